#!/usr/bin/env bash
# Process 1 of a test's Kubernetes node. support/node.py starts it in the node's folder.
set -euo pipefail

# Everything below would damage a machine if it ran as the real root or in the machine's namespaces.
read -r _ outside _ </proc/self/uid_map
[[ $$ -eq 1 && $outside -ne 0 ]]

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
for hierarchy in $HIERARCHIES; do
    folder=/sys/fs/cgroup/${hierarchy#name=}
    mkdir "$folder"
    [[ $hierarchy != name=* ]] || hierarchy=none,$hierarchy
    mount -t cgroup -o "$hierarchy" cgroup "$folder"
done
mount -t tmpfs tmpfs /run
# On a disk, the end of each container would wait for everything that the machine has written.
mount -t tmpfs tmpfs /var/lib
mount --bind log /var/log
# runc needs its own libseccomp, and looks for that in a cache which this user cannot open.
mount --bind conda/lib/libseccomp.so.2 /usr/lib/*-linux-gnu/libseccomp.so.2
mount --make-rshared /
hostname node

# There is no default route and no link to the machine, so no packet can leave.
ip link set lo up
ip link add eth0 type veth peer name eth1
ip address add "$ADDRESS/24" dev eth0
ip link set eth0 up
ip link set eth1 up
ip route add "$SERVICES" dev eth0
echo 1 >/proc/sys/net/ipv4/ip_forward

containerd --config containerd.toml >log/containerd.log 2>&1 &
touch network-ready
until [[ -e kubeconfig.json ]]; do sleep 0.2; done

kubelet --config kubelet.json --kubeconfig kubeconfig.json --node-ip "$ADDRESS" >log/kubelet.log 2>&1 &
# The zeros keep it from the settings of connection tracking, some of which are the machine's.
kube-proxy --kubeconfig kubeconfig.json --proxy-mode iptables --oom-score-adj 0 --conntrack-max-per-core 0 \
    --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 >log/kube-proxy.log 2>&1 &

wait -n || true
tail -n 8 log/*.log
exit 1
