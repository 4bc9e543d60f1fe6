# Run with: promtool test rules alerts.test.yml
#
# Series have one value a minute, and "0x9" is ten zeros. Fleet "a" has the fault. Fleet "b" has
# services of the same names and a near miss, and must neither raise the alert nor hide it.

rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: A whole fleet is down, which raises one alert and not one for each part
    interval: 1m
    input_series:
      - series: 'up{job="flint", fleet="a", instance="c1", service_role="controller"}'
        values: 1 0x20
      - series: 'up{job="flint", fleet="a", instance="r1", service_role="router"}'
        values: 1 0x20
      - series: 'up{job="flint", fleet="b", instance="c1", service_role="controller"}'
        values: 1x21
      - series: 'flint_controller_leads{fleet="b", instance="c1"}'
        values: 1x21
      - series: 'flint_ready{fleet="b", instance="r1", service_role="router"}'
        values: 1x21
      - series: 'flint_ready{fleet="b", instance="sk1", service_role="safekeeper"}'
        values: 1x21
    alert_rule_test:
      - {alertname: FlintUnreachable, eval_time: 2m, exp_alerts: []}
      - alertname: FlintUnreachable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a}
            exp_annotations:
              summary: Prometheus can scrape no service of fleet a.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintunreachable
      - {alertname: FlintServiceDown, eval_time: 20m, exp_alerts: []}
      - {alertname: FlintNoLeadingController, eval_time: 20m, exp_alerts: []}
      - {alertname: FlintNoRouter, eval_time: 20m, exp_alerts: []}
      - {alertname: FlintQuorumLost, eval_time: 20m, exp_alerts: []}

  - name: Service discovery drops a whole fleet, and links follow the external label
    interval: 1m
    external_labels: {flint_docs: "https://wiki.example.com/flint"}
    input_series:
      - series: 'up{job="flint", fleet="a", instance="c1", service_role="controller"}'
        values: 1 stale
    alert_rule_test:
      - alertname: FlintUnreachable
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a}
            exp_annotations:
              summary: Prometheus can scrape no service of fleet a.
              runbook_url: https://wiki.example.com/flint/monitoring.md#flintunreachable
      - {alertname: FlintUnreachable, eval_time: 62m, exp_alerts: []}

  - name: A service stays down, and another restarts twice
    interval: 1m
    input_series:
      - series: 'up{job="flint", fleet="a", instance="c1", service_role="controller"}'
        values: 1x10
      - series: 'up{job="flint", fleet="a", instance="ps1", service_role="pageserver"}'
        values: 1 0x9
      - series: 'up{job="flint", fleet="b", instance="c1", service_role="controller"}'
        values: 1x10
      - series: 'up{job="flint", fleet="b", instance="ps1", service_role="pageserver"}'
        values: 1 0x3 1 0x4
    alert_rule_test:
      - {alertname: FlintUnreachable, eval_time: 10m, exp_alerts: []}
      - {alertname: FlintServiceDown, eval_time: 5m, exp_alerts: []}
      - alertname: FlintServiceDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, service_role: pageserver, instance: ps1}
            exp_annotations:
              summary: Prometheus cannot scrape the pageserver ps1.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintservicedown

  - name: A service stays unready through an upgrade
    interval: 1m
    input_series:
      - series: 'flint_ready{fleet="a", instance="sk1", service_role="safekeeper", version="1"}'
        values: 0x4 stale
      - series: 'flint_ready{fleet="a", instance="sk1", service_role="safekeeper", version="2"}'
        values: _x5 0x5
      - series: 'flint_ready{fleet="b", instance="sk1", service_role="safekeeper", version="1"}'
        values: 0x9 1
    alert_rule_test:
      - {alertname: FlintServiceNotReady, eval_time: 9m, exp_alerts: []}
      - alertname: FlintServiceNotReady
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, service_role: safekeeper, instance: sk1}
            exp_annotations:
              summary: The safekeeper sk1 runs, but is not ready.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintservicenotready

  - name: A certificate that two services use has 29 days left, and another has 31
    interval: 1m
    input_series:
      - series: 'flint_certificate_expiry_seconds{fleet="a", instance="sk1", file="tls.crt", fingerprint="1"}'
        values: 2505600x60
      - series: 'flint_certificate_expiry_seconds{fleet="a", instance="sk2", file="tls.crt", fingerprint="1"}'
        values: 2505600x60
      - series: 'flint_certificate_expiry_seconds{fleet="b", instance="sk1", file="tls.crt", fingerprint="2"}'
        values: 2678400x60
    alert_rule_test:
      - {alertname: FlintCertificateExpiring, eval_time: 59m, exp_alerts: []}
      - alertname: FlintCertificateExpiring
        eval_time: 1h
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, file: tls.crt}
            exp_annotations:
              summary: A certificate in tls.crt has less than 30 days left.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintcertificateexpiring

  - name: The only controller dies, a standby takes over, and two Flints share a name
    interval: 1m
    input_series:
      - series: 'up{job="flint", fleet="a", instance="r1", service_role="router"}'
        values: 1x5
      - series: 'flint_controller_leads{fleet="a", instance="c1"}'
        values: 1 stale
      - series: 'up{job="flint", fleet="b", instance="r1", service_role="router"}'
        values: 1x5
      - series: 'flint_controller_leads{fleet="b", instance="c1"}'
        values: 1 stale
      - series: 'flint_controller_leads{fleet="b", instance="c2"}'
        values: 0 0 0 1x2
      - series: 'flint_controller_leads{fleet="c", instance="c1"}'
        values: 1x5
      - series: 'flint_controller_leads{fleet="c", instance="c2"}'
        values: 1x5
    alert_rule_test:
      - {alertname: FlintNoLeadingController, eval_time: 1m, exp_alerts: []}
      - alertname: FlintNoLeadingController
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a}
            exp_annotations:
              summary: Fleet a has 0 leading controllers, and needs one.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintnoleadingcontroller
          - exp_labels: {severity: critical, fleet: c}
            exp_annotations:
              summary: Fleet c has 2 leading controllers, and needs one.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintnoleadingcontroller

  - name: A standby controller dies, and another is drained
    interval: 1m
    input_series:
      - series: 'flint_controller_members{fleet="a", instance="c1"}'
        values: 2x11
      - series: 'flint_controller_leads{fleet="a", instance="c1"}'
        values: 1x11
      - series: 'flint_controller_leads{fleet="a", instance="c2"}'
        values: 0 stale
      - series: 'flint_controller_members{fleet="b", instance="c1"}'
        values: 2x5 1x5
      - series: 'flint_controller_leads{fleet="b", instance="c1"}'
        values: 1x11
      - series: 'flint_controller_leads{fleet="b", instance="c2"}'
        values: 0 stale
    alert_rule_test:
      - {alertname: FlintControllerMissing, eval_time: 10m, exp_alerts: []}
      - alertname: FlintControllerMissing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a}
            exp_annotations:
              summary: Not all of the 2 controllers of fleet a are running.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintcontrollermissing

  - name: One router is down and the other has no routes, or just one is down
    interval: 1m
    input_series:
      - series: 'up{job="flint", fleet="a", instance="r1", service_role="router"}'
        values: 0x2
      - series: 'up{job="flint", fleet="a", instance="r2", service_role="router"}'
        values: 1x2
      - series: 'flint_ready{fleet="a", instance="r2", service_role="router"}'
        values: 0x2
      - series: 'flint_ready{fleet="a", instance="c1", service_role="controller"}'
        values: 1x2
      - series: 'up{job="flint", fleet="b", instance="r1", service_role="router"}'
        values: 0x2
      - series: 'up{job="flint", fleet="b", instance="r2", service_role="router"}'
        values: 1x2
      - series: 'flint_ready{fleet="b", instance="r2", service_role="router"}'
        values: 1x2
    alert_rule_test:
      - {alertname: FlintNoRouter, eval_time: 1m, exp_alerts: []}
      - alertname: FlintNoRouter
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a}
            exp_annotations:
              summary: No router of fleet a takes clients.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintnorouter

  - name: A router loses a controller that leads, or there is none to hear from
    interval: 1m
    input_series:
      - series: 'flint_router_has_controller{fleet="a", instance="r1"}'
        values: 0x5
      - series: 'flint_controller_leads{fleet="a", instance="c1"}'
        values: 1x5
      - series: 'flint_router_has_controller{fleet="b", instance="r1"}'
        values: 0x5
      - series: 'flint_controller_leads{fleet="b", instance="c1"}'
        values: 0x5
    alert_rule_test:
      - {alertname: FlintRouterWithoutController, eval_time: 4m, exp_alerts: []}
      - alertname: FlintRouterWithoutController
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, instance: r1}
            exp_annotations:
              summary: The router r1 does not hear from the controller.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintrouterwithoutcontroller

  - name: A followed primary stays away
    interval: 1m
    input_series:
      - series: 'flint_controller_source_up{fleet="a", instance="c1", tenant="shop"}'
        values: 0x6
      - series: 'flint_controller_source_up{fleet="a", instance="c1", tenant="blog"}'
        values: 0x2 1x4
    alert_rule_test:
      - {alertname: FlintSourceNotFollowed, eval_time: 4m, exp_alerts: []}
      - alertname: FlintSourceNotFollowed
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a, tenant: shop}
            exp_annotations:
              summary: Tenant shop gets no WAL from the primary that it follows.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintsourcenotfollowed

  - name: Agents stay away through a takeover
    interval: 1m
    input_series:
      - series: 'flint_controller_agent_up{fleet="a", instance="c1", agent="db1"}'
        values: 0 0 stale
      - series: 'flint_controller_agent_up{fleet="a", instance="c2", agent="db1"}'
        values: _ _ 0x3
      - series: 'flint_controller_agent_up{fleet="b", instance="c1", agent="db1"}'
        values: 0x4 1
      - series: 'flint_controller_agent_up{fleet="b", instance="c1", agent="db2"}'
        values: 1x5
    alert_rule_test:
      - {alertname: FlintNoAgent, eval_time: 1m, exp_alerts: []}
      - alertname: FlintNoAgent
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a}
            exp_annotations:
              summary: No agent of fleet a answers the controller.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintnoagent
      - {alertname: FlintAgentUnreachable, eval_time: 4m, exp_alerts: []}
      - alertname: FlintAgentUnreachable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, agent: db1}
            exp_annotations:
              summary: The agent db1 does not answer the controller.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintagentunreachable

  - name: A primary and a replica are not ready, and others stop slowly or fail over
    interval: 1m
    input_series:
      - series: 'flint_controller_endpoint_up{fleet="a", tenant="shop", endpoint="main"}'
        values: 0x5
      - series: 'flint_compute_up{fleet="a", tenant="shop", endpoint="main", role="primary"}'
        values: 0x5
      - series: 'flint_controller_endpoint_up{fleet="a", tenant="blog", endpoint="main"}'
        values: 0x5
      - series: 'flint_compute_up{fleet="a", tenant="blog", endpoint="main", role="replica"}'
        values: 0x5
      - series: 'flint_controller_endpoint_up{fleet="a", tenant="full", endpoint="main"}'
        values: 0x5
      - series: 'flint_compute_up{fleet="a", tenant="full", endpoint="main", role="primary"}'
        values: 0x5
      - series: 'flint_tenant_at_storage_limit{fleet="a", tenant="full"}'
        values: 1x5
      # It is being suspended, so the controller no longer expects it to run.
      - series: 'flint_controller_endpoint_up{fleet="b", tenant="shop", endpoint="main"}'
        values: 1 stale
      - series: 'flint_compute_up{fleet="b", tenant="shop", endpoint="main", role="primary"}'
        values: 1 0x4
      - series: 'flint_controller_endpoint_up{fleet="b", tenant="blog", endpoint="main"}'
        values: 0x2 1x2
      - series: 'flint_compute_up{fleet="b", tenant="blog", endpoint="main", role="primary"}'
        values: 0x2 1x2
    alert_rule_test:
      - {alertname: FlintPrimaryNotReady, eval_time: 2m, exp_alerts: []}
      - alertname: FlintPrimaryNotReady
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a, tenant: shop, endpoint: main}
            exp_annotations:
              summary: The primary main of tenant shop is not ready.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintprimarynotready
      - {alertname: FlintEndpointNotReady, eval_time: 4m, exp_alerts: []}
      - alertname: FlintEndpointNotReady
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, tenant: blog, endpoint: main}
            exp_annotations:
              summary: The endpoint main of tenant blog is not ready.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintendpointnotready

  - name: Replicas lag in time, in bytes, or by an unknown amount
    interval: 1m
    input_series:
      - series: 'flint_compute_lag_seconds{fleet="a", tenant="shop", endpoint="slow"}'
        values: 61x10
      - series: 'flint_compute_lag_bytes{fleet="a", tenant="shop", endpoint="far"}'
        values: 1100000000x10
      - series: 'flint_compute_lag_stale{fleet="a", tenant="shop", endpoint="lost"}'
        values: 1x10
      - series: 'flint_compute_lag_seconds{fleet="a", tenant="shop", endpoint="delayed"}'
        values: 3600x10
      - series: 'flint_compute_delayed{fleet="a", tenant="shop", endpoint="delayed"}'
        values: 1x10
      - series: 'flint_compute_lag_seconds{fleet="b", tenant="shop", endpoint="slow"}'
        values: 59x10
      - series: 'flint_compute_lag_bytes{fleet="b", tenant="shop", endpoint="far"}'
        values: 1000000000x10
      - series: 'flint_compute_lag_stale{fleet="b", tenant="shop", endpoint="lost"}'
        values: 1x4 0x5
    alert_rule_test:
      - {alertname: FlintReplicaBehind, eval_time: 9m, exp_alerts: []}
      - alertname: FlintReplicaBehind
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, tenant: shop, endpoint: slow}
            exp_annotations:
              summary: The replica slow of tenant shop is over a minute or 1 GB behind.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintreplicabehind
          - exp_labels: {severity: warning, fleet: a, tenant: shop, endpoint: far}
            exp_annotations:
              summary: The replica far of tenant shop is over a minute or 1 GB behind.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintreplicabehind
      - {alertname: FlintReplicaCutOff, eval_time: 4m, exp_alerts: []}
      - alertname: FlintReplicaCutOff
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, tenant: shop, endpoint: lost}
            exp_annotations:
              summary: The replica lost of tenant shop hears from no safekeeper.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintreplicacutoff

  - name: A snapshot stays open, or a report ends after 50 minutes
    interval: 1m
    input_series:
      - series: 'flint_compute_vacuum_held_transactions{fleet="a", tenant="shop", endpoint="main", standby="reports"}'
        values: 0+600000x62
      - series: 'flint_compute_vacuum_held_transactions{fleet="b", tenant="shop", endpoint="main", standby="reports"}'
        values: 0+600000x50 20x11
    alert_rule_test:
      - {alertname: FlintVacuumHeldBack, eval_time: 61m, exp_alerts: []}
      - alertname: FlintVacuumHeldBack
        eval_time: 62m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, tenant: shop, endpoint: main, standby: reports}
            exp_annotations:
              summary: The standby reports holds back vacuum on main of tenant shop.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintvacuumheldback

  - name: An upgrade is left unfinished, or is finished within the day. Values are five minutes apart.
    interval: 5m
    input_series:
      - series: 'flint_compute_outdated{fleet="a", tenant="shop", endpoint="main"}'
        values: 1x288
      - series: 'flint_compute_outdated{fleet="a", tenant="shop", endpoint="reports"}'
        values: 0x288
      - series: 'flint_compute_outdated{fleet="b", tenant="shop", endpoint="main"}'
        values: 1x280 0x7
    alert_rule_test:
      - {alertname: FlintComputesOutdated, eval_time: 23h, exp_alerts: []}
      - alertname: FlintComputesOutdated
        eval_time: 24h
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a}
            exp_annotations:
              summary: Fleet a has computes that run an older build (1 in all).
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintcomputesoutdated

  - name: Groups of three and of five have a bare majority, beside sound ones and a lone safekeeper
    interval: 1m
    input_series:
      - {series: 'flint_safekeeper_voters{fleet="a", instance="sk1", group="three"}', values: 3x10}
      - {series: 'flint_ready{fleet="a", instance="sk1"}', values: 1x10}
      - {series: 'flint_safekeeper_voters{fleet="a", instance="sk2", group="three"}', values: 3x10}
      - {series: 'flint_ready{fleet="a", instance="sk2"}', values: 1x10}
      - {series: 'flint_safekeeper_voters{fleet="a", instance="sk3", group="three"}', values: 3x10}
      - {series: 'flint_ready{fleet="a", instance="sk3"}', values: 0x10}
      - {series: 'flint_safekeeper_voters{fleet="a", instance="sk4", group="five"}', values: 5x10}
      - {series: 'flint_ready{fleet="a", instance="sk4"}', values: 1x10}
      - {series: 'flint_safekeeper_voters{fleet="a", instance="sk5", group="five"}', values: 5x10}
      - {series: 'flint_ready{fleet="a", instance="sk5"}', values: 1x10}
      - {series: 'flint_safekeeper_voters{fleet="a", instance="sk6", group="five"}', values: 5x10}
      - {series: 'flint_ready{fleet="a", instance="sk6"}', values: 1x10}
      - {series: 'flint_safekeeper_voters{fleet="b", instance="sk7", group="five"}', values: 5x10}
      - {series: 'flint_ready{fleet="b", instance="sk7"}', values: 1x10}
      - {series: 'flint_safekeeper_voters{fleet="b", instance="sk8", group="five"}', values: 5x10}
      - {series: 'flint_ready{fleet="b", instance="sk8"}', values: 1x10}
      - {series: 'flint_safekeeper_voters{fleet="b", instance="sk9", group="five"}', values: 5x10}
      - {series: 'flint_ready{fleet="b", instance="sk9"}', values: 1x10}
      - {series: 'flint_safekeeper_voters{fleet="b", instance="sk10", group="five"}', values: 5x10}
      - {series: 'flint_ready{fleet="b", instance="sk10"}', values: 1x10}
      - {series: 'flint_safekeeper_voters{fleet="b", instance="sk11", group="lone"}', values: 1x10}
      - {series: 'flint_ready{fleet="b", instance="sk11"}', values: 1x10}
    alert_rule_test:
      - {alertname: FlintQuorumAtRisk, eval_time: 9m, exp_alerts: []}
      - alertname: FlintQuorumAtRisk
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a, group: three}
            exp_annotations:
              summary: The safekeeper group three is one failure from losing its quorum.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintquorumatrisk
          - exp_labels: {severity: critical, fleet: a, group: five}
            exp_annotations:
              summary: The safekeeper group five is one failure from losing its quorum.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintquorumatrisk

  - name: The only group loses its quorum, or holds an election
    interval: 1m
    input_series:
      - series: 'up{job="flint", fleet="a", instance="sk1", service_role="safekeeper"}'
        values: 1x2
      - series: 'flint_ready{fleet="a", instance="sk1", service_role="safekeeper"}'
        values: 1 0 0
      - series: 'up{job="flint", fleet="b", instance="sk1", service_role="safekeeper"}'
        values: 1x2
      - series: 'flint_ready{fleet="b", instance="sk1", service_role="safekeeper"}'
        values: 1 0 1
    alert_rule_test:
      - {alertname: FlintQuorumLost, eval_time: 1m, exp_alerts: []}
      - alertname: FlintQuorumLost
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a}
            exp_annotations:
              summary: A safekeeper group of fleet a has no quorum, so its commits wait.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintquorumlost

  - name: Every member of a second group dies, or its branch has moved to the first
    interval: 1m
    input_series:
      - series: 'flint_ready{fleet="a", instance="sk1", service_role="safekeeper"}'
        values: 1x3
      - series: 'flint_safekeeper_end_lsn{fleet="a", instance="sk1", branch="x"}'
        values: 9x3
      - series: 'flint_ready{fleet="a", instance="sk4", service_role="safekeeper"}'
        values: 1 stale
      - series: 'flint_safekeeper_end_lsn{fleet="a", instance="sk4", branch="y"}'
        values: 9 stale
      - series: 'flint_controller_endpoint_up{fleet="a", tenant="shop", endpoint="main", branch="y"}'
        values: 1 0x2
      - series: 'flint_compute_up{fleet="a", tenant="shop", endpoint="main", role="primary"}'
        values: 1 0x2
      - series: 'flint_ready{fleet="b", instance="sk1", service_role="safekeeper"}'
        values: 1x3
      - series: 'flint_safekeeper_end_lsn{fleet="b", instance="sk1", branch="y"}'
        values: _ 9x2
      - series: 'flint_ready{fleet="b", instance="sk4", service_role="safekeeper"}'
        values: 1 stale
      - series: 'flint_safekeeper_end_lsn{fleet="b", instance="sk4", branch="y"}'
        values: 9 stale
      - series: 'flint_controller_endpoint_up{fleet="b", tenant="shop", endpoint="main", branch="y"}'
        values: 1 0x2
      - series: 'flint_compute_up{fleet="b", tenant="shop", endpoint="main", role="primary"}'
        values: 1 0x2
      # A reader can be on a dormant branch, which no safekeeper has.
      - series: 'flint_controller_endpoint_up{fleet="b", tenant="shop", endpoint="past", branch="z"}'
        values: 0x3
      - series: 'flint_compute_up{fleet="b", tenant="shop", endpoint="past", role="reader"}'
        values: 0x3
    alert_rule_test:
      - {alertname: FlintQuorumLost, eval_time: 1m, exp_alerts: []}
      - alertname: FlintQuorumLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a}
            exp_annotations:
              summary: A safekeeper group of fleet a has no quorum, so its commits wait.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintquorumlost

  - name: One branch has 2 GB of WAL on a safekeeper, or two have 600 MB each
    interval: 1m
    input_series:
      - series: 'flint_safekeeper_wal_bytes{fleet="a", instance="sk1", branch="x"}'
        values: 2147483648x15
      - series: 'flint_safekeeper_wal_bytes{fleet="b", instance="sk1", branch="x"}'
        values: 600000000x15
      - series: 'flint_safekeeper_wal_bytes{fleet="b", instance="sk1", branch="y"}'
        values: 600000000x15
    alert_rule_test:
      - {alertname: FlintWalPilingUp, eval_time: 14m, exp_alerts: []}
      - alertname: FlintWalPilingUp
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, instance: sk1}
            exp_annotations:
              summary: The safekeeper sk1 holds 2GiB of one branch's WAL.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintwalpilingup

  - name: A scrubber finds damaged WAL once, and another had found some before a restart
    interval: 1m
    input_series:
      - series: 'flint_safekeeper_unrepaired_total{fleet="a", instance="sk1"}'
        values: 0x4 1x430
      - series: 'flint_safekeeper_unrepaired_total{fleet="b", instance="sk1"}'
        values: 3x4 0x430
    alert_rule_test:
      - {alertname: FlintWalDamaged, eval_time: 4m, exp_alerts: []}
      - alertname: FlintWalDamaged
        eval_time: 6h10m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a, instance: sk1}
            exp_annotations:
              summary: The safekeeper sk1 has found WAL that is damaged in every copy.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintwaldamaged
      - {alertname: FlintWalDamaged, eval_time: 7h10m, exp_alerts: []}

  - name: A page server stays away, and another restarts
    interval: 1m
    input_series:
      - series: 'flint_controller_pageserver_up{fleet="a", instance="c1", pageserver="ps1"}'
        values: 0x5
      - series: 'flint_controller_pageserver_up{fleet="b", instance="c1", pageserver="ps1"}'
        values: 0x4 1
    alert_rule_test:
      - {alertname: FlintPageServerUnreachable, eval_time: 4m, exp_alerts: []}
      - alertname: FlintPageServerUnreachable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, pageserver: ps1}
            exp_annotations:
              summary: The page server ps1 is not ready, or does not answer the controller.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintpageserverunreachable

  - name: One copy of a branch stops ingesting, and another branch halts
    interval: 1m
    input_series:
      - series: 'flint_safekeeper_end_lsn{fleet="a", instance="sk1", branch="x"}'
        values: 1000+100x20
      - series: 'flint_safekeeper_end_lsn{fleet="a", instance="sk2", branch="x"}'
        values: 1000+100x20
      - series: 'flint_pageserver_ingested_lsn{fleet="a", instance="ps1", branch="x"}'
        values: 1000x20
      - series: 'flint_pageserver_ingested_lsn{fleet="a", instance="ps2", branch="x"}'
        values: 1000+100x20
      - series: 'flint_safekeeper_end_lsn{fleet="a", instance="sk1", branch="y"}'
        values: 1000+100x20
      - series: 'flint_pageserver_ingested_lsn{fleet="a", instance="ps3", branch="y"}'
        values: 1000x20
      - series: 'flint_pageserver_halted{fleet="a", instance="ps3", branch="y"}'
        values: 1x20
      # It is a minute behind under a load of 100 MB a second.
      - series: 'flint_safekeeper_end_lsn{fleet="b", instance="sk1", branch="x"}'
        values: 6000000000+6000000000x20
      - series: 'flint_pageserver_ingested_lsn{fleet="b", instance="ps1", branch="x"}'
        values: 0+6000000000x20
      - series: 'flint_pageserver_halted{fleet="b", instance="ps1", branch="x"}'
        values: 0x20
    alert_rule_test:
      - {alertname: FlintIngestBehind, eval_time: 12m, exp_alerts: []}
      - alertname: FlintIngestBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, instance: ps1}
            exp_annotations:
              summary: The page server ps1 is over two minutes behind on the WAL of 1 of its branches.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintingestbehind
      - {alertname: FlintIngestHalted, eval_time: 0m, exp_alerts: []}
      - alertname: FlintIngestHalted
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a, instance: ps3, branch: y}
            exp_annotations:
              summary: The page server ps3 cannot read the WAL of branch y.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintingesthalted

  - name: Uploads stop, or are three minutes behind, or have nothing to do
    interval: 1m
    input_series:
      - series: 'flint_pageserver_ingested_lsn{fleet="a", instance="ps1", branch="x"}'
        values: 1000 1100x19
      - series: 'flint_pageserver_uploaded_lsn{fleet="a", instance="ps1", branch="x"}'
        values: 1000x20
      - series: 'flint_pageserver_ingested_lsn{fleet="b", instance="ps1", branch="x"}'
        values: 1300+100x20
      - series: 'flint_pageserver_uploaded_lsn{fleet="b", instance="ps1", branch="x"}'
        values: 1000+100x20
      - series: 'flint_pageserver_ingested_lsn{fleet="b", instance="ps1", branch="y"}'
        values: 1000x20
      - series: 'flint_pageserver_uploaded_lsn{fleet="b", instance="ps1", branch="y"}'
        values: 1000x20
    alert_rule_test:
      - {alertname: FlintUploadsBehind, eval_time: 15m, exp_alerts: []}
      - alertname: FlintUploadsBehind
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, instance: ps1}
            exp_annotations:
              summary: The page server ps1 is over ten minutes behind on the uploads of 1 of its branches.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintuploadsbehind

  - name: A scrubber finds files with no good copy, and another repairs what it finds
    interval: 1m
    input_series:
      - series: 'flint_pageserver_lost_extents{fleet="a", instance="ps1"}'
        values: 0 2 2
      - series: 'flint_pageserver_lost_extents{fleet="b", instance="ps1"}'
        values: 0 0 0
      - series: 'flint_pageserver_repairs_total{fleet="b", instance="ps1"}'
        values: 0 2 2
    alert_rule_test:
      - {alertname: FlintPagesDamaged, eval_time: 1m, exp_alerts: []}
      - alertname: FlintPagesDamaged
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a, instance: ps1}
            exp_annotations:
              summary: The page server ps1 has found files that are damaged in every copy (2 in all).
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintpagesdamaged

  - name: One disk is full, one is tight, and one is full for a minute
    interval: 1m
    input_series:
      - series: 'flint_pageserver_disk_full{fleet="a", instance="ps1"}'
        values: 1x2
      - series: 'flint_pageserver_writes_stopped{fleet="a", instance="ps1", branch="x"}'
        values: 1x2
      - series: 'flint_pageserver_disk_full{fleet="a", instance="ps2"}'
        values: 0x2
      - series: 'flint_pageserver_writes_stopped{fleet="a", instance="ps2", branch="x"}'
        values: 1x2
      - series: 'flint_pageserver_writes_stopped{fleet="a", instance="ps2", branch="y"}'
        values: 0x2
      - series: 'flint_pageserver_disk_full{fleet="b", instance="ps2"}'
        values: 0 1 1
      - series: 'flint_pageserver_writes_stopped{fleet="b", instance="ps2", branch="x"}'
        values: 0 1 1
    alert_rule_test:
      - {alertname: FlintPageServerDiskFull, eval_time: 1m, exp_alerts: []}
      - alertname: FlintPageServerDiskFull
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a, instance: ps1}
            exp_annotations:
              summary: The disk of the page server ps1 is full, so writes are refused.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintpageserverdiskfull
      - {alertname: FlintPageServerRefusesWrites, eval_time: 1m, exp_alerts: []}
      - alertname: FlintPageServerRefusesWrites
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, fleet: a, instance: ps2}
            exp_annotations:
              summary: The page server ps2 is short of disk, and refuses writes to 1 of its branches.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flintpageserverrefuseswrites

  - name: A tenant stays at its storage limit, and another drops a table
    interval: 1m
    input_series:
      - series: 'flint_tenant_at_storage_limit{fleet="a", instance="c1", tenant="shop"}'
        values: 1x5
      - series: 'flint_tenant_at_storage_limit{fleet="b", instance="c1", tenant="shop"}'
        values: 1x4 0
    alert_rule_test:
      - {alertname: FlintTenantAtStorageLimit, eval_time: 4m, exp_alerts: []}
      - alertname: FlintTenantAtStorageLimit
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, tenant: shop}
            exp_annotations:
              summary: The tenant shop is at its storage limit, so its writes are refused.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flinttenantatstoragelimit

  - name: Nobody reads a slot, unlike one that advances, a child branch and a reader
    interval: 1m
    input_series:
      - series: 'flint_controller_history_hold_lsn{fleet="a", instance="c1", tenant="shop", branch_name="main", kind="slot", holder="cdc"}'
        values: 1000x29 stale
      - series: 'flint_controller_history_hold_lsn{fleet="a", instance="c2", tenant="shop", branch_name="main", kind="slot", holder="cdc"}'
        values: _x30 1000x45
      - series: 'flint_controller_history_hold_lsn{fleet="b", instance="c1", tenant="shop", branch_name="main", kind="slot", holder="cdc"}'
        values: 1000+10x75
      - series: 'flint_controller_history_hold_lsn{fleet="b", instance="c1", tenant="shop", branch_name="main", kind="branch", holder="staging"}'
        values: 1000x75
      - series: 'flint_controller_history_hold_lsn{fleet="b", instance="c1", tenant="shop", branch_name="main", kind="reader", holder="past"}'
        values: 1000x75
    alert_rule_test:
      - {alertname: FlintHistoryHeld, eval_time: 74m, exp_alerts: []}
      - alertname: FlintHistoryHeld
        eval_time: 75m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: a, tenant: shop, branch_name: main, kind: slot, holder: cdc}
            exp_annotations:
              summary: The slot cdc holds back the history of branch main of tenant shop.
              runbook_url: file:///usr/share/doc/flint/docs/monitoring.md#flinthistoryheld

  - name: Nothing fires through a rolling restart, a takeover, a move and a suspension
    interval: 1m
    input_series:
      # Each service is away for a minute or two. No controller leads in minute 16.
      - series: 'up{job="flint", fleet="a", instance="sk1", service_role="safekeeper"}'
        values: 1x1 0x1 1x36
      - series: 'flint_ready{fleet="a", instance="sk1", service_role="safekeeper"}'
        values: 1x1 stale _ 1x36
      - series: 'up{job="flint", fleet="a", instance="sk2", service_role="safekeeper"}'
        values: 1x3 0x1 1x34
      - series: 'flint_ready{fleet="a", instance="sk2", service_role="safekeeper"}'
        values: 1x3 stale _ 1x34
      - series: 'up{job="flint", fleet="a", instance="sk3", service_role="safekeeper"}'
        values: 1x5 0x1 1x32
      - series: 'flint_ready{fleet="a", instance="sk3", service_role="safekeeper"}'
        values: 1x5 stale _ 1x32
      - series: 'up{job="flint", fleet="a", instance="ps1", service_role="pageserver"}'
        values: 1x7 0x1 1x30
      - series: 'flint_ready{fleet="a", instance="ps1", service_role="pageserver"}'
        values: 1x7 stale _ 1x30
      - series: 'up{job="flint", fleet="a", instance="ps2", service_role="pageserver"}'
        values: 1x9 0x1 1x28
      - series: 'flint_ready{fleet="a", instance="ps2", service_role="pageserver"}'
        values: 1x9 stale _ 1x28
      - series: 'up{job="flint", fleet="a", instance="db1", service_role="agent"}'
        values: 1x11 0 1x27
      - series: 'flint_ready{fleet="a", instance="db1", service_role="agent"}'
        values: 1x11 stale 1x27
      - series: 'up{job="flint", fleet="a", instance="r1", service_role="router"}'
        values: 1x12 0 1x26
      - series: 'flint_ready{fleet="a", instance="r1", service_role="router"}'
        values: 1x12 stale 1x26
      - series: 'up{job="flint", fleet="a", instance="c2", service_role="controller"}'
        values: 1x13 0x1 1x24
      - series: 'flint_ready{fleet="a", instance="c2", service_role="controller"}'
        values: 1x13 stale _ 1x24
      - series: 'up{job="flint", fleet="a", instance="c1", service_role="controller"}'
        values: 1x15 0x1 1x22
      - series: 'flint_ready{fleet="a", instance="c1", service_role="controller"}'
        values: 1x15 stale _ 1x22
      - series: 'flint_controller_leads{fleet="a", instance="c1"}'
        values: 1x15 stale _ 0x22
      - series: 'flint_controller_members{fleet="a", instance="c1"}'
        values: 2x15 stale _ 2x22
      - series: 'flint_controller_agent_up{fleet="a", instance="c1", agent="db1"}'
        values: 1x11 0 1x2 stale
      - series: 'flint_controller_pageserver_up{fleet="a", instance="c1", pageserver="ps1"}'
        values: 1x7 0x1 1x5 stale
      - series: 'flint_controller_endpoint_up{fleet="a", instance="c1", tenant="shop", endpoint="main", branch="x"}'
        values: 1x11 0 1x2 stale
      - series: 'flint_controller_leads{fleet="a", instance="c2"}'
        values: 0x13 stale _ 0 1x23
      - series: 'flint_controller_members{fleet="a", instance="c2"}'
        values: 2x13 stale _ 2x24
      - series: 'flint_controller_agent_up{fleet="a", instance="c2", agent="db1"}'
        values: _x17 1x23
      - series: 'flint_controller_pageserver_up{fleet="a", instance="c2", pageserver="ps1"}'
        values: _x17 1x23
      - series: 'flint_controller_endpoint_up{fleet="a", instance="c2", tenant="shop", endpoint="main", branch="x"}'
        values: _x17 1x3 stale
      - series: 'flint_router_has_controller{fleet="a", instance="r1"}'
        values: 1x12 stale 1x1 0 1x23
      # The branch is written to until minute 20, and is then suspended.
      - series: 'flint_compute_up{fleet="a", instance="db1", tenant="shop", endpoint="main", role="primary"}'
        values: 1x11 stale 1x7 stale
      - series: 'flint_safekeeper_voters{fleet="a", instance="sk1", group="default"}'
        values: 3x1 stale _ 3x36
      - series: 'flint_safekeeper_leader{fleet="a", instance="sk1"}'
        values: 1x1 stale _ 0x1 1x34
      - series: 'flint_safekeeper_end_lsn{fleet="a", instance="sk1", branch="x"}'
        values: 1000+100x1 stale _ 1400+100x16 3000x19
      - series: 'flint_safekeeper_voters{fleet="a", instance="sk2", group="default"}'
        values: 3x3 stale _ 3x34
      - series: 'flint_safekeeper_leader{fleet="a", instance="sk2"}'
        values: 0x3 stale _ 0x34
      - series: 'flint_safekeeper_end_lsn{fleet="a", instance="sk2", branch="x"}'
        values: 1000+100x3 stale _ 1600+100x14 3000x19
      - series: 'flint_safekeeper_voters{fleet="a", instance="sk3", group="default"}'
        values: 3x5 stale _ 3x32
      - series: 'flint_safekeeper_leader{fleet="a", instance="sk3"}'
        values: 0x1 1x3 stale _ 0x32
      - series: 'flint_safekeeper_end_lsn{fleet="a", instance="sk3", branch="x"}'
        values: 1000+100x5 stale _ 1800+100x12 3000x19
      # Its tenant is on one page server, and moves to the other in minute 19.
      - series: 'flint_pageserver_ingested_lsn{fleet="a", instance="ps1", branch="x"}'
        values: 1000+100x7 stale _ 2000+100x9 stale
      - series: 'flint_pageserver_uploaded_lsn{fleet="a", instance="ps1", branch="x"}'
        values: 1000x2 1100+100x4 stale _ 1800+100x9 stale
      - series: 'flint_pageserver_ingested_lsn{fleet="a", instance="ps2", branch="x"}'
        values: _x19 2900+100x1 3000x19
      - series: 'flint_pageserver_uploaded_lsn{fleet="a", instance="ps2", branch="x"}'
        values: _x19 2700+100x3 3000x17
    promql_expr_test:
      - expr: last_over_time(ALERTS{alertstate="firing"}[1h])
        eval_time: 40m
        exp_samples: []
      - expr: max(count_over_time(ALERTS{alertname="FlintQuorumAtRisk", alertstate="pending"}[1h]))
        eval_time: 40m
        exp_samples: [{labels: "{}", value: 6}]
