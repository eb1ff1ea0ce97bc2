#!/bin/sh
# Install the proxy and the browser that the tests drive. Outside CI, their tests are skipped if that cannot be done.
set -e
missing=""
for name in nginx chromium; do
    PATH="$PATH:/usr/sbin" command -v "$name" >/dev/null || missing="$missing $name"
done
[ -n "$missing" ] || exit 0
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq
    # shellcheck disable=SC2086
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
else
    echo "To run every test, install:$missing" >&2
fi
