#!/usr/bin/env bash
# The GPU's parity tests, the benchmark and two short trainings.
# Usage: benchmarks/gpu.sh PHOTO_FOLDER DETECTOR...
set -euo pipefail
photos=${1:?give a folder of photos, and then one or more detectors}
shift
runs=$(mktemp -d)
trap 'rm -rf "$runs"' EXIT
root=$(dirname "$0")/..

python -c "import torch; print(torch.cuda.get_device_name())"
python -m pytest "$root/tests" -q -n 0 -k cuda
python "$root/benchmarks/detection.py" "$@" --photos "$photos" --count 64 --repeats 1 --device cuda
python "$root/benchmarks/detection.py" "$@" --photos "$photos" --count 64 --agreement --device cuda
for task in scene shape; do
    time python "$root/train.py" task=$task device=cuda output_dir="$runs/$task"
done
