#!/usr/bin/env bash
# Runs all that needs a GPU, as far as this machine's cards allow, and writes one file about it.
set -uo pipefail
cd "$(dirname "$0")/.." || exit 2
python=${PYTHON:-.venv/bin/python}
report=${REPORT:-gpu-report.txt}

cards=$("$python" -c 'import torch; print(torch.cuda.device_count())') || exit 2
if [[ $cards == 0 ]]; then
    echo "PyTorch sees no GPU here. \`hvtrain doctor\` says why." >&2
    exit 2
fi
parts=(loop gpt2 uniter checkpoints growth memory proof)
if ((cards > 1)); then
    parts+=(pipeline replicas tracing llama tensor-parallel generation sharding host)
    parts+=(finetune-fsdp2 finetune-ddp finetune-zero2 finetune-even)
fi

failed=()
# A part that fails must not hide those after it.
run() {
    local name=$1
    shift
    printf '\n===== %s =====\n' "$name" | tee -a "$report"
    "$@" 2>&1 | tee -a "$report" || failed+=("$name")
}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
echo "hvtrain $(git describe --always --dirty 2>/dev/null), $cards GPU(s), $(date -u +%F)" >"$report"
run machine "$python" -m torch.utils.collect_env
run doctor "$python" -m hvtrain doctor
run tests "$python" -m pytest -m gpu -ra tests
for part in "${parts[@]}"; do
    run "benchmark $part" "$python" -m benchmarks --device cuda --only "$part" --output "$scratch/out"
done
printf '\nFailed: %s\n' "${failed[*]:-nothing}" | tee -a "$report"
echo "Wrote $report. It names this machine's paths and packages; read it before you share it."
((${#failed[@]} == 0))
