#!/bin/sh
# Prints the README's capture of the dashboard, from a throw-away home. Needs `agent` and tmux.
set -eu
AGENTD_HOME=$(mktemp -d)
export AGENTD_HOME
trap 'tmux -S "$AGENTD_HOME/tmux" kill-server; agent shutdown >/dev/null 2>&1; rm -r "$AGENTD_HOME"' EXIT
cd /tmp
{
  agent new --name nightly
  agent schedule --cron '0 3 * * *' --to nightly 'Run the tests'
  agent new --name review /academy
  agent wait review
} >/dev/null 2>&1
tmux -S "$AGENTD_HOME/tmux" new -d -x 90 -y 10 'agent attach'
sleep 1
tmux -S "$AGENTD_HOME/tmux" capture-pane -p
