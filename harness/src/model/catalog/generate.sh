#!/bin/sh
# Regenerates models.tsv from the latest @earendil-works/pi-ai. npm_config_registry selects another registry.
# Usage: generate.sh [AGENT]   AGENT is a binary built from this tree; the default is target/debug/agent.
set -eu
directory=$(dirname "$0")
agent=${1:-$directory/../../../../target/debug/agent}
AGENTD_HOME=$(mktemp -d)
export AGENTD_HOME
trap '"$agent" shutdown >/dev/null; rm -rf "$AGENTD_HOME"' EXIT
"$agent" models --refresh >/dev/null
cat "$AGENTD_HOME/models.tsv" >"$directory/models.tsv"
