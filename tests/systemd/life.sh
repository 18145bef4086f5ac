# shellcheck shell=bash source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"
unit=afdo-live@web profile=/var/lib/afdo-live/web/daemon.afdo
cp /opt/release-1 /opt/daemon
add_service web /opt/daemon
add_drop_in $unit.service quick <<<$'[Service]\nRestartSec=0\nEnvironment="OPTIONS=--freq 4000"'

: It starts before its target, and waits
systemctl start $unit
is $unit StatusText '^waiting'
pid=$(systemctl show --value -p MainPID $unit)
[[ $(stat -c %u "/proc/$pid") != 0 ]]
if (($(</proc/sys/kernel/perf_event_paranoid) <= 2)); then
    : It has given up CAP_SYS_ADMIN
    grep -q 'CapPrm:.0000014000080004' "/proc/$pid/status"
fi

: A reload rolls
systemctl start web
eventually after_a_roll $unit grep -q serve_release_1 $profile
eventually is $unit StatusText '^recording, [0-9]+ samples, rolled daemon.afdo'

: The target restarts, in a new cgroup
systemctl stop web
eventually is $unit StatusText '^waiting'
eventually is $unit ActiveState '^active'
systemctl reload $unit
before=$(samples web)
systemctl start web
eventually after_a_roll $unit has_more_samples_than web $((before + 300))

: The target is upgraded
cp /opt/release-2 /opt/new && mv /opt/new /opt/daemon
systemctl restart web
eventually after_a_roll $unit grep -q serve_release_2 $profile
is $unit MainPID "^$pid$"

: The recorder crashes, and goes on from its counts, with a binary that is no longer on the disk
systemctl stop $unit
before=$(samples web)
rm /opt/daemon
systemctl start $unit
target=$(systemctl show --value -p MainPID web)
systemctl kill --signal KILL $unit
eventually is $unit NRestarts '^1'
eventually is $unit ActiveState '^active'
rm /var/lib/afdo-live/web/summary.json $profile
eventually after_a_roll $unit test -e /var/lib/afdo-live/web/summary.json
(($(samples web) >= before))
eventually after_a_roll $unit grep -q serve_release_2 $profile

: It stops with a last roll, and the target has noticed nothing
systemctl stop $unit
is $unit Result '^success'
grep -q '"finished": true' /var/lib/afdo-live/web/summary.json
is web MainPID "^$target$"
journalctl --sync
journalctl -u $unit -p info..info -o cat | grep -x 'web.service has started'
