#!/usr/bin/env bash
# Runs a Kubernetes of one node, as process 1 of new namespaces. It has no route out, changes no
# setting of the machine, and ends as one.
#
#   node.sh STATE_FOLDER PROGRAMS_PREFIX
set -euo pipefail
STATE=$1 PREFIX=$2 ADDRESS=10.88.0.1
export PATH=$PREFIX/bin:$PATH:/usr/sbin KUBECONFIG=$STATE/kubeconfig
cd "$STATE"
mkdir logs
start() { "$@" >"logs/$1.log" 2>&1 & }

mount --make-rprivate /
for folder in /run /var/log /var/lib /opt; do mount -t tmpfs none "$folder"; done
mount --bind "$STATE" "$STATE"
for folder in /run /var/lib "$STATE"; do mount --make-shared "$folder"; done
mount -t tmpfs none /sys/fs/cgroup
for controller in cpu cpuacct cpuset memory devices freezer blkio pids none,name=systemd; do
    mkdir "/sys/fs/cgroup/${controller#*=}"
    mount -t cgroup -o "$controller" none "/sys/fs/cgroup/${controller#*=}"
done
# The kubelet insists on these values, and would otherwise set them for the whole machine.
for setting in vm/overcommit_memory=1 kernel/panic=10 kernel/panic_on_oops=1; do
    file=/run/${setting//\//-}
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done

hostname node
ip link set lo up
ip link add node type veth peer name nowhere
ip address add "$ADDRESS/24" dev node
ip link set node up
ip link set nowhere up
ip route add 10.96.0.0/16 dev node
echo 1 >/proc/sys/net/ipv4/ip_forward
# This notes every connection from one pod to another, for the test of the network policies.
nft -f - <<END
table ip seen {
    set connections { type ipv4_addr . ipv4_addr . inet_service; flags dynamic; size 65535; }
    chain forward {
        type filter hook forward priority -1;
        tcp flags == syn add @connections { ip saddr . ip daddr . tcp dport }
    }
}
END

token=$(openssl rand -hex 16)
echo "$token,admin,admin,system:masters" >tokens.csv
openssl genrsa -out accounts.key 2048
flint certificate tls --host "$ADDRESS" --host 10.96.0.1
cat >kubeconfig <<END
{apiVersion: v1, kind: Config, current-context: test,
 clusters: [{name: test, cluster: {server: "https://$ADDRESS:6443", certificate-authority: $STATE/tls/ca.crt}}],
 users: [{name: admin, user: {token: "$token"}}],
 contexts: [{name: test, context: {cluster: test, user: admin}}]}
END
chmod 600 kubeconfig

start etcd --data-dir /run/etcd
# Later versions copy a node's zone to its pods without being asked.
start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address "$ADDRESS" \
    --tls-cert-file tls/tls.crt --tls-private-key-file tls/tls.key --token-auth-file tokens.csv \
    --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/16 \
    --service-account-issuer "https://$ADDRESS:6443" --service-account-key-file accounts.key \
    --service-account-signing-key-file accounts.key --kubelet-preferred-address-types InternalIP \
    --feature-gates PodTopologyLabelsAdmission=true

mkdir cni
cat >cni/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp",
 "ipam": {"type": "host-local", "subnet": "10.89.0.0/16", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
cat >containerd.toml <<END
version = 2
root = "$STATE/containerd"
state = "/run/containerd"
grpc.address = "$STATE/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {bin_dir = "$PREFIX/lib/cni", conf_dir = "$STATE/cni"}
END
start containerd --config containerd.toml

until kubectl get --raw /readyz >/dev/null 2>&1; do sleep 0.5; done
start kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 \
    --service-account-private-key-file accounts.key --root-ca-file tls/ca.crt
start kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port 0
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$STATE/containerd.sock
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
failSwapOn: false
oomScoreAdj: 0
protectKernelDefaults: true
resolvConf: ""
clusterDNS: [$ADDRESS]
clusterDomain: cluster.local
podLogsDir: $STATE/pods
syncFrequency: 5s
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi, nodefs.available: 100Mi, imagefs.available: 100Mi}
END
start kubelet --config kubelet.yaml --kubeconfig kubeconfig --root-dir "$STATE/kubelet" \
    --node-ip "$ADDRESS" --node-labels topology.kubernetes.io/zone=west-1
start kube-proxy --kubeconfig kubeconfig --proxy-mode iptables --oom-score-adj 0 \
    --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0
# As in a real cluster, a replaced pod's name goes on giving its old address for a while.
cat >Corefile <<END
.:53 {
    bind $ADDRESS
    kubernetes cluster.local {
        kubeconfig $STATE/kubeconfig test
        ttl 5
    }
    cache 5
}
END
start coredns -conf Corefile
touch started
exec catatonit -P
