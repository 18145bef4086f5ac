# shellcheck shell=bash source-path=SCRIPTDIR
source "$(dirname "$0")/common.sh"
unit=afdo-live@web profile=/var/lib/afdo-live/web/release-1.afdo
# dpkg knows which packages this machine has, but not their files, of which it warns at length.
mkdir -p /var/lib/dpkg/{info,updates}
quiet_dpkg() { dpkg "$@" 2> >(grep -v 'files list file' >&2); }

: It installs, and one command records a service, for a build user to read
quiet_dpkg --install /scratch/afdo-live.deb
test -s /usr/share/man/man1/afdo-live.1.gz
test -s /usr/share/bash-completion/completions/afdo-live
afdo-live doctor /opt/release-1
add_service web /opt/release-1
systemctl start web
systemctl enable --now $unit
eventually after_a_roll $unit test -e $profile
setpriv --reuid 1234 --regid 1234 --groups afdo-live grep -q serve_release_1 $profile

: An upgrade restarts the recorder
pid=$(systemctl show --value -p MainPID $unit)
quiet_dpkg --install /scratch/afdo-live.deb
is $unit ActiveState '^active'
if is $unit MainPID "^$pid$"; then false; fi

: Removal stops it and keeps the profiles, and a purge leaves nothing
quiet_dpkg --remove afdo-live
is $unit ActiveState '^inactive'
test -e $profile
quiet_dpkg --purge afdo-live
test ! -e /var/lib/afdo-live
test ! -L /etc/systemd/system/multi-user.target.wants/$unit.service
