#!/usr/bin/env bash
# Measures a model on this machine, and leaves a folder to send in.
# Usage: measure.sh FOLDER [--model-root DIR] [--drive DIR]...
set -euo pipefail
# shellcheck source=k3-public-bench/env.sh
. "$(dirname "$0")/env.sh"

if [ $# = 0 ] || [[ $1 == -* ]] || [ -e "$1" ]; then
    echo "Give a new folder, and then any --model-root and --drive: $0 FOLDER [FLAGS]" >&2
    exit 2
fi
if ! command -v "$MILLRACE" >/dev/null; then
    echo "$MILLRACE is not installed. Run 'cargo install --path .', or set MILLRACE to its path." >&2
    exit 1
fi
folder=$1
shift

if ! findings=$("$MILLRACE" doctor --json "$@"); then
    "$MILLRACE" doctor "$@" >&2 || true
    exit 1
fi
mkdir -p "$folder"
echo "$findings" >"$folder/doctor.json"
cp "$(dirname "$0")/env.sh" "$folder/"

# The first start makes the int8 trunk, which no run should pay for.
"$MILLRACE" run --max-new 1 "$@" >/dev/null

status=0
usual=(--reps "$REPETITIONS" --timeout "$TIMEOUT_S" --keep-going "$@")
"$MILLRACE" benchmark --workloads "$WORKLOADS" --divergence --output-dir "$folder/arms" "${usual[@]}" || status=$?
# 130 is Ctrl-C.
if [ $status != 130 ]; then
    "$MILLRACE" benchmark --workloads "$LADDER_WORKLOADS" --ladder --output-dir "$folder/ladder" "${usual[@]}" || status=$?
fi
echo "The results are in $folder. They name this machine's paths, and hold no text of yours." >&2
exit $status
