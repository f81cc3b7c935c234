#!/usr/bin/env bash
# The pipeline on Debian's fortunes. Usage: tools/demo.sh PATH_TO_TONIC
set -euo pipefail
mkdir -p runs
folder=$(mktemp -d runs/demo-XXXX)

# A line with only a percent sign ends each fortune. Make each one a document.
for file in /usr/share/games/fortunes/*.u8; do
  [[ $file == *art.u8 ]] || sed 's/^%$/<|endoftext|>/' "$file"
done >"$folder/fortunes.txt"

TONIC=$1 exec "$(dirname "$0")/pipeline.sh" --config tiny --data "$folder/fortunes.txt" --output-dir "$folder"
