# shellcheck shell=bash
# Shared by the scripts that tests/service.rs runs under a real systemd. /opt holds the builds of daemon.c.

trap 'set +x; journalctl --no-pager -n 60; head -n 60 /var/lib/afdo-live/*/summary.json' ERR
set -E

# eventually COMMAND...: the deadline only ends a failing test.
eventually() {
    local - deadline=$((SECONDS + 90))
    set +x
    until "$@"; do
        ((SECONDS < deadline)) || return 1
        sleep 0.2
    done
}

# is UNIT PROPERTY PATTERN
is() { systemctl show --value -p "$2" "$1" | grep -qE "$3"; }

# after_a_roll UNIT COMMAND...
after_a_roll() { systemctl reload "$1" && "${@:2}" 2>/dev/null; }

# samples NAME: those in the summary of the output folder NAME.
samples() { grep -m1 '"samples"' "/var/lib/afdo-live/$1/summary.json" | tr -dc 0-9; }
has_more_samples_than() { (($(samples "$1") > $2)); }

# add_service NAME PROGRAM: another user's, in a mount namespace of its own.
add_service() {
    printf '[Service]\nExecStart=%s\nUser=nobody\nPrivateTmp=yes\n' "$2" >"/etc/systemd/system/$1.service"
    systemctl daemon-reload
}

# add_drop_in UNIT NAME, from standard input.
add_drop_in() {
    install -D -m 644 /dev/stdin "/etc/systemd/system/$1.d/$2.conf"
    systemctl daemon-reload
}
