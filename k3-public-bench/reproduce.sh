#!/usr/bin/env bash
# Measures the project's own figures again, on made-up weights.
# Usage: reproduce.sh SCRATCH RESULTS [PART]...
set -euo pipefail

all=(replay kernels cpu start peer cores forecast drafts jobs concurrency long demo accuracy tower gpu card night)
if [ $# -lt 2 ]; then
    echo "Give a directory with 50 GB free, one for the results, and any of: ${all[*]}" >&2
    exit 2
fi
mkdir -p "$1" "$2/logs"
scratch=$(realpath "$1")
results=$(realpath "$2")
shift 2
cd "$(dirname "$0")/.."
millrace=target/release/millrace

log() { "${@:2}" | tee "$results/logs/$1.log"; }
engine() { cargo bench -q --bench engine -- "$@"; }

# Prints the directory of that preset, and makes it first if need be.
made_up() {
    [ -e "$scratch/$1/config.json" ] || [ -e "$scratch/$1/k3-meta/config.json" ] ||
        $millrace synth --preset "$1" "$scratch/$1"
    echo "$scratch/$1"
}

part_replay() {
    mkdir -p "$results/manifests"
    MANIFESTS="$results/manifests" log replay cargo bench -q --bench replay -- --bandwidth 200
    for bandwidth in 84 620; do
        log "replay-$bandwidth" cargo bench -q --bench replay -- --bandwidth "$bandwidth" \
            "one drive" "two drives" "three drives" "four drives" RAID-0
    done
    gzip -9nf "$results"/manifests/*.txt
    scripts/charts.py "$results"
}
part_kernels() { log kernels cargo bench -q --bench kernels; }
part_cpu() { log cpu engine cpu "$(made_up slice)"; }
part_tower() {
    log tower-cpu engine tower cpu 3
    log photo-cpu engine photo cpu 1
}
part_gpu() { log gpu engine gpu "$(made_up slice)" || echo "skipped: no GPU can be used"; }
part_start() { log cold-start scripts/cold_start.py --model "$(made_up slice)"; }
part_peer() {
    [ -n "${LLAMA_BENCH:-}" ] || { echo "skipped: set LLAMA_BENCH and GGUF" && return; }
    log beside-llama scripts/beside_llama.py --model "$(made_up slice)" --llama-bench "$LLAMA_BENCH" --gguf "$GGUF"
}
part_cores() {
    local arms=() out
    for ((threads = 1; threads <= $(nproc); threads *= 2)); do arms+=("--arm=$threads=--threads=$threads"); done
    out=$(mktemp -d -p "$scratch")
    log cores $millrace benchmark --model-root "$(made_up slice)" --device cpu --draft off \
        --workloads PP192 --output-dir "$out" "${arms[@]}"
}
part_forecast() {
    log forecast-slice scripts/forecast.py --model-root "$(made_up slice)"
    log forecast-full scripts/forecast.py --model-root "$(made_up full)" --tokens 8 --rounds 1
}
part_drafts() {
    log drafts engine drafts "$(made_up slice)"
    log wrong-drafts engine wrong-drafts "$(made_up slice)"
    log wrong-drafts-batch engine wrong-drafts "$(made_up slice)" batch
    log invoices scripts/demo/invoices.py
}
part_jobs() { log jobs engine jobs "$(made_up slice)"; }
part_concurrency() { log concurrency scripts/concurrency.py --model "$(made_up slice)"; }
part_long() { log long-context scripts/long_context.py; }
part_demo() { log demo scripts/demo/evaluate.py --cases 200; }
part_accuracy() {
    log accuracy cargo test -q --release --lib -- --nocapture int8_is_as_close
    log simulation cargo test -q --release --lib simulation -- --nocapture
}
part_card() {
    command -v nvidia-smi >/dev/null || { echo "skipped: there is no NVIDIA card" && return; }
    SLICE=$(made_up slice) log card-tests cargo test -q --release --lib -- --ignored --nocapture cuda_ card_matches slice_on_a
    log card-slice engine card "$(made_up slice)"
    log card-large engine full "$(made_up full)" large 8192 8192 8192+decode 21873 21873 21873
    log card-small engine full "$(made_up full)" small 8+decode 4096 4096 4096
    log card-none engine full "$(made_up full)" cpu 8+decode
    log tower-card engine tower cuda 27
    log photo-card engine photo cuda 1
}
part_night() {
    command -v nvidia-smi >/dev/null || { echo "skipped: there is no NVIDIA card" && return; }
    local case
    for case in 80:sequences=128 80:lines=660; do
        log "night-${case//[:=]/-}" engine night "$(made_up full)" "${case%:*}" "${case#*:}"
    done
}

[ $# != 0 ] || set -- "${all[@]}"
for part; do
    [ "$(type -t "part_$part")" = function ] || { echo "There is no part $part. Use any of: ${all[*]}" >&2 && exit 2; }
done
cargo build --release
for part; do
    echo "== $part"
    "part_$part"
done
