#!/usr/bin/env bash
# Put the programs that the deployment and camera tests use into DIRECTORY/bin. Needs micromamba and apt.
set -euo pipefail
mkdir -p "${1:?usage: install-tools.sh DIRECTORY}"
directory=$(cd "$1" && pwd)

micromamba create --yes --quiet --prefix "$directory/conda" --override-channels --channel conda-forge \
    buf docker-compose etcd grpcurl kubernetes-helm kubernetes-server mediamtx "nginx>=1.27.3"

# conda-forge's Prometheus has no promtool. Unpacking Debian's needs no root and starts no service.
mkdir -p "$directory/debian/lists/partial" "$directory/bin"
cd "$directory/debian"
apt=(apt-get -qq -o "Dir::State::Lists=$PWD/lists" -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache=)
"${apt[@]}" update
"${apt[@]}" download prometheus
"${apt[@]}" download promtool 2>/dev/null || true # A package of its own since Debian 13.
for package in *.deb; do dpkg --extract "$package" .; done

ln -sf "$directory"/debian/usr/bin/prom{etheus,tool} "$directory/conda/sbin/nginx" \
    "$directory"/conda/bin/{buf,docker-compose,etcd,grpcurl,helm,kube-apiserver,mediamtx} "$directory/bin"
