#!/bin/sh
# Usage: bootstrap.sh ROOTFS
#
# Creates a Debian root file system in the directory ROOTFS, with this host's release and mirror.
# An existing one is reused if the same version of this script created it.
set -eu
rootfs=$1
cmp -s "$0" "$rootfs/bootstrap-script" && exit 0

release=$(. /etc/os-release && echo "$VERSION_CODENAME")
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' "Codename: $release" | head -n 1)
rm -rf --one-file-system "$rootfs"
debootstrap --variant=minbase --include=systemd,systemd-sysv,dbus,openssh-server,curl \
    "$release" "$rootfs" "${mirror:?run apt-get update first}"

# The containers have no external network, so the packages that they install must be in apt's cache.
cp /etc/hosts "$rootfs/etc/hosts"
chroot "$rootfs" apt-get clean
chroot "$rootfs" apt-get update -q
chroot "$rootfs" apt-get install -qy --download-only --no-install-recommends prometheus
echo '127.0.0.1 localhost' >"$rootfs/etc/hosts"
echo 'nameserver 127.0.0.1' >"$rootfs/etc/resolv.conf"

# Let root in any container log in to any other over SSH.
chroot "$rootfs" sh -ec "
    mkdir -p /root/.ssh && cd /root/.ssh
    ssh-keygen -q -t ed25519 -N '' -f id_ed25519
    cp id_ed25519.pub authorized_keys
    echo \"* \$(cat /etc/ssh/ssh_host_ed25519_key.pub)\" >known_hosts"

cp "$0" "$rootfs/bootstrap-script"
