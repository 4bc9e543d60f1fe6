# Alerts for Flint. docs/monitoring.md has a section for each, and alerts.test.yml tests each.
#
# Targets must have the labels job="flint", fleet, instance and service_role. Every join and every
# aggregation keeps "fleet", so several Flints can share one Prometheus.
#
# Only the leading controller has the metrics of agents, endpoints and tenants. Rules drop its
# "instance", so that an alert is the same one after a takeover.

groups:
  - name: flint-services
    rules:
      # A target that service discovery has dropped has no "up", so this looks back for the fleet.
      - alert: FlintUnreachable
        expr: |
          group by (fleet) (last_over_time(up{job="flint"}[1h]))
          unless on (fleet) up{job="flint"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus can scrape no service of fleet {{ $labels.fleet }}.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintunreachable'

      - alert: FlintServiceDown
        expr: |
          max by (fleet, service_role, instance) (up{job="flint"}) == 0
          and on (fleet) up{job="flint"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot scrape the {{ $labels.service_role }} {{ $labels.instance }}.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintservicedown'

      - alert: FlintServiceNotReady
        expr: max by (fleet, service_role, instance) (flint_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.service_role }} {{ $labels.instance }} runs, but is not ready.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintservicenotready'

      - alert: FlintCertificateExpiring
        expr: min by (fleet, file) (flint_certificate_expiry_seconds) - time() < 30 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A certificate in {{ $labels.file }} has less than 30 days left.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintcertificateexpiring'

      - alert: FlintNoLeadingController
        expr: |
          (
            sum by (fleet) (flint_controller_leads)
            or 0 * group by (fleet) (up{job="flint"} == 1)
          ) != 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Fleet {{ $labels.fleet }} has {{ $value }} leading controllers, and needs one.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintnoleadingcontroller'

      - alert: FlintControllerMissing
        expr: max by (fleet) (flint_controller_members) > count by (fleet) (flint_controller_leads)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Not all of the {{ $value }} controllers of fleet {{ $labels.fleet }} are running.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintcontrollermissing'

      - alert: FlintNoRouter
        expr: |
          group by (fleet) (up{job="flint"} == 1)
          unless on (fleet) flint_ready{service_role="router"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router of fleet {{ $labels.fleet }} takes clients.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintnorouter'

      - alert: FlintRouterWithoutController
        expr: |
          max by (fleet, instance) (flint_router_has_controller) == 0
          and on (fleet) flint_controller_leads == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The router {{ $labels.instance }} does not hear from the controller.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintrouterwithoutcontroller'

  - name: flint-computes
    rules:
      - alert: FlintNoAgent
        expr: max by (fleet) (flint_controller_agent_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No agent of fleet {{ $labels.fleet }} answers the controller.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintnoagent'

      - alert: FlintAgentUnreachable
        expr: max by (fleet, agent) (flint_controller_agent_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent {{ $labels.agent }} does not answer the controller.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintagentunreachable'

      # The controller leaves out endpoints that are stopped or suspended. Only agents know roles.
      - alert: FlintPrimaryNotReady
        expr: |
          max by (fleet, tenant, endpoint) (flint_controller_endpoint_up) == 0
          and on (fleet, tenant, endpoint) flint_compute_up{role="primary"}
          unless on (fleet, tenant) flint_tenant_at_storage_limit == 1
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The primary {{ $labels.endpoint }} of tenant {{ $labels.tenant }} is not ready.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintprimarynotready'

      - alert: FlintEndpointNotReady
        expr: |
          max by (fleet, tenant, endpoint) (flint_controller_endpoint_up) == 0
          unless on (fleet, tenant, endpoint) flint_compute_up{role="primary"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The endpoint {{ $labels.endpoint }} of tenant {{ $labels.tenant }} is not ready.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintendpointnotready'

      - alert: FlintReplicaBehind
        expr: |
          (
            max by (fleet, tenant, endpoint) (flint_compute_lag_seconds) > 60
            or max by (fleet, tenant, endpoint) (flint_compute_lag_bytes) > 2 ^ 30
          )
          unless on (fleet, tenant, endpoint) flint_compute_delayed == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The replica {{ $labels.endpoint }} of tenant {{ $labels.tenant }} is over a minute or 1 GB behind.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintreplicabehind'

      - alert: FlintReplicaCutOff
        expr: min by (fleet, tenant, endpoint) (flint_compute_lag_stale) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The replica {{ $labels.endpoint }} of tenant {{ $labels.tenant }} hears from no safekeeper.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintreplicacutoff'

      - alert: FlintVacuumHeldBack
        expr: max by (fleet, tenant, endpoint, standby) (flint_compute_vacuum_held_transactions) > 1e6
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The standby {{ $labels.standby }} holds back vacuum on {{ $labels.endpoint }} of tenant {{ $labels.tenant }}.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintvacuumheldback'

      - alert: FlintComputesOutdated
        expr: sum by (fleet) (flint_compute_outdated) > 0
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: Fleet {{ $labels.fleet }} has computes that run an older build ({{ $value }} in all).
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintcomputesoutdated'

  - name: flint-safekeepers
    rules:
      # The ready voters are a bare majority. A lone safekeeper is left out.
      - alert: FlintQuorumAtRisk
        expr: |
          count by (fleet, group) (flint_safekeeper_voters and on (fleet, instance) flint_ready == 1)
          == floor(max by (fleet, group) (flint_safekeeper_voters > 1) / 2) + 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The safekeeper group {{ $labels.group }} is one failure from losing its quorum.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintquorumatrisk'

      # A safekeeper is ready only while its group has a quorum. The second half finds a lost group
      # among healthy ones. Its offset leaves out a branch that is too new to have been scraped.
      - alert: FlintQuorumLost
        expr: |
          (
            group by (fleet) (up{job="flint"} == 1)
            unless on (fleet) flint_ready{service_role="safekeeper"} == 1
          )
          or group by (fleet) (
            flint_controller_endpoint_up == 0
            and on (fleet, tenant, endpoint) flint_compute_up{role="primary"} offset 1m
            unless on (fleet, branch) (flint_safekeeper_end_lsn and on (fleet, instance) flint_ready == 1)
          )
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A safekeeper group of fleet {{ $labels.fleet }} has no quorum, so its commits wait.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintquorumlost'

      - alert: FlintWalPilingUp
        expr: max by (fleet, instance) (flint_safekeeper_wal_bytes) > 2 ^ 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The safekeeper {{ $labels.instance }} holds {{ $value | humanize1024 }}B of one branch's WAL.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintwalpilingup'

      # The scrubber counts the same damage again every six hours, until it is mended.
      - alert: FlintWalDamaged
        expr: max by (fleet, instance) (increase(flint_safekeeper_unrepaired_total[7h])) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The safekeeper {{ $labels.instance }} has found WAL that is damaged in every copy.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintwaldamaged'

  - name: flint-page-servers
    rules:
      - alert: FlintPageServerUnreachable
        expr: max by (fleet, pageserver) (flint_controller_pageserver_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The page server {{ $labels.pageserver }} is not ready, or does not answer the controller.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintpageserverunreachable'

      # Two services are never scraped at the same moment, so the difference of their present LSNs
      # grows with the rate of writes. This and the next rule compare with an earlier LSN instead.
      - alert: FlintIngestBehind
        expr: |
          count by (fleet, instance) (
            flint_pageserver_ingested_lsn
            < on (fleet, branch) group_left () max by (fleet, branch) (flint_safekeeper_end_lsn offset 2m)
            unless on (fleet, instance, branch) flint_pageserver_halted == 1
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The page server {{ $labels.instance }} is over two minutes behind on the WAL of {{ $value }} of its branches.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintingestbehind'

      - alert: FlintUploadsBehind
        expr: |
          count by (fleet, instance) (
            flint_pageserver_uploaded_lsn
            < on (fleet, instance, branch) flint_pageserver_ingested_lsn offset 10m
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The page server {{ $labels.instance }} is over ten minutes behind on the uploads of {{ $value }} of its branches.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintuploadsbehind'

      - alert: FlintIngestHalted
        expr: max by (fleet, instance, branch) (flint_pageserver_halted) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The page server {{ $labels.instance }} cannot read the WAL of branch {{ $labels.branch }}.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintingesthalted'

      - alert: FlintPagesDamaged
        expr: max by (fleet, instance) (flint_pageserver_lost_extents) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The page server {{ $labels.instance }} has found files that are damaged in every copy ({{ $value }} in all).
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintpagesdamaged'

      - alert: FlintPageServerDiskFull
        expr: max by (fleet, instance) (flint_pageserver_disk_full) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The disk of the page server {{ $labels.instance }} is full, so writes are refused.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintpageserverdiskfull'

      - alert: FlintPageServerRefusesWrites
        expr: |
          count by (fleet, instance) (flint_pageserver_writes_stopped == 1)
          unless on (fleet, instance) flint_pageserver_disk_full == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The page server {{ $labels.instance }} is short of disk, and refuses writes to {{ $value }} of its branches.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintpageserverrefuseswrites'

  - name: flint-tenants
    rules:
      - alert: FlintTenantAtStorageLimit
        expr: max by (fleet, tenant) (flint_tenant_at_storage_limit) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The tenant {{ $labels.tenant }} is at its storage limit, so its writes are refused.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flinttenantatstoragelimit'

      # A child branch or a reader keeps one point on purpose. A holder that advances is at work.
      - alert: FlintHistoryHeld
        expr: |
          max by (fleet, tenant, branch_name, kind, holder) (
            flint_controller_history_hold_lsn{kind!~"branch|reader"}
          )
          == max by (fleet, tenant, branch_name, kind, holder) (
            flint_controller_history_hold_lsn offset 1h
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.kind }} {{ $labels.holder }} holds back the history of branch {{ $labels.branch_name }} of tenant {{ $labels.tenant }}.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flinthistoryheld'

      - alert: FlintSourceNotFollowed
        expr: max by (fleet, tenant) (flint_controller_source_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Tenant {{ $labels.tenant }} gets no WAL from the primary that it follows.
          runbook_url: '{{ or $externalLabels.flint_docs "file:///usr/share/doc/flint/docs" }}/monitoring.md#flintsourcenotfollowed'
