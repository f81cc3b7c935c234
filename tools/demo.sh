#!/usr/bin/env bash
# Text in, a served FP8 model out. Usage: tools/demo.sh PATH_TO_TONIC
set -euo pipefail
readonly tonic=$1
mkdir -p runs
folder=$(mktemp -d runs/demo-XXXX)

show() {
  printf '\n$ %s\n' "$*" >&2
  "$@"
}

# A line with only a percent sign ends each of Debian's fortunes. Make each one a document.
for file in /usr/share/games/fortunes/*.u8; do
  [[ $file == *art.u8 ]] || sed 's/^%$/<|endoftext|>/' "$file"
done >"$folder/fortunes.txt"

show "$tonic" train --config tiny --data "$folder/fortunes.txt" --output-dir "$folder/run"
show "$tonic" export --checkpoint "$folder/run" --quantize fp8 --output-dir "$folder/fortunes"

printf '\n$ %s\n' "$tonic serve $folder/fortunes --port 0" >&2
"$tonic" serve "$folder/fortunes" --port 0 2>"$folder/serve.log" &
server=$!
trap 'kill $server 2>/dev/null; wait' EXIT
until url=$(grep -soE 'http://[0-9.]+:[0-9]+' "$folder/serve.log"); do
  kill -0 $server 2>/dev/null || { cat "$folder/serve.log" >&2 && exit 1; }
  sleep 0.1
done

readonly prompt="The meaning of life is"
request=$(jq -cn --arg prompt "$prompt" '{model: "fortunes", $prompt, max_tokens: 40, temperature: 0.7, seed: 1}')
printf "\n$ curl %s --json '%s'\n" "$url/v1/completions" "$request" >&2
curl --silent --show-error --fail-with-body --noproxy '*' "$url/v1/completions" --json "$request" |
  jq -r --arg prompt "$prompt" '$prompt + .choices[0].text'
