# Kills a session's processes when it reads `end`, or when standard input closes because the harness was killed.
# Every other input line holds the process tags, separated by `|`, and then the ids of the live process groups.
# $1 is the NAME=VALUE environment entry that also identifies the session's processes.
trap '' HUP INT TERM
tags=none groups=
while read -r first rest && [ "$first" != end ]; do tags=$first groups=$rest; done
for group in $groups; do kill -s KILL -- "-$group"; done
# A process that left its group is still tagged. It may fork during a scan, so the scan repeats while it finds any.
kill_tagged() {
  for _ in 1 2 3 4 5; do
    tagged=$(grep -lzxF "$1" /proc/[0-9]*/environ; grep -lE "^Max file locks +[0-9]+ +($tags) " /proc/[0-9]*/limits)
    [ -n "$tagged" ] || break
    for file in $tagged; do
      pid=${file#/proc/}
      kill -s KILL "${pid%/*}"
    done
  done
}
kill_tagged "$1"
# The first scan can miss a command that was being spawned when the harness died.
[ "$first" = end ] || { sleep 1; kill_tagged "$1"; }
