# shellcheck shell=bash source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"
add_service web /opt/release-1
add_service cache-server /opt/stripped
ln -s cache-server.service /etc/systemd/system/cache.service
systemctl start web cache-server

: A stripped service, known by an alias, is warned of and never fails the unit
systemctl start afdo-live@cache
eventually after_a_roll afdo-live@cache has_more_samples_than cache 150
eventually is afdo-live@cache StatusText 'no profile was written: /opt/stripped'
systemctl stop afdo-live@cache
is afdo-live@cache Result '^success'
journalctl --sync
journalctl -u afdo-live@cache -p warning -o cat | grep 'no debug information'

: A wrong configuration fails the start, and is not tried again
echo 'intreval = "1s"' >/etc/afdo-live.toml
if systemctl start afdo-live; then false; fi
is afdo-live ActiveState '^failed'
journalctl --sync
journalctl -u afdo-live -p err -o cat | grep 'nearest known one is .interval'

: The example file works for several targets, and a build user in the group reads their profiles
sed 's/"nginx"/"web"/; s/"redis-server"/"cache"/' /opt/systemd/afdo-live.toml >/etc/afdo-live.toml
systemd-sysusers /opt/systemd/sysusers.conf
add_drop_in afdo-live.service user </opt/systemd/static-user.conf
systemctl start afdo-live
is afdo-live StatusText '^cache: recording.*; web: recording'
profile=/var/lib/afdo-live/web/release-1.afdo
eventually after_a_roll afdo-live test -e $profile
setpriv --reuid 1234 --regid 1234 --groups afdo-live grep -q serve_release_1 $profile
if setpriv --reuid 1234 --regid 1234 --clear-groups cat $profile; then false; fi
systemctl stop afdo-live
is afdo-live Result '^success'
has_more_samples_than cache 150

if [[ $(uname -m) == x86_64 ]]; then
    : With its drop-in, the unit traces
    add_drop_in afdo-live@web.service trace </opt/systemd/trace.conf
    add_drop_in afdo-live@web.service options <<<$'[Service]\nEnvironment="OPTIONS=--trace --trace-budget 20"'
    systemctl start afdo-live@web
    traced=/var/lib/afdo-live-traced/web
    eventually after_a_roll afdo-live@web grep -q '"method": "traces"' $traced/summary.json
    eventually after_a_roll afdo-live@web setpriv --reuid 1234 --regid 1234 --groups afdo-live \
        grep -q serve_release_1 $traced/release-1.afdo
    [[ $(stat -c %U $profile) == afdo-live ]]
fi
