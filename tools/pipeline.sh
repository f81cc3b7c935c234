#!/usr/bin/env bash
# Text in, a served FP8 model out. It is installed as tonic-pipeline. TONIC names the program to run.
set -euo pipefail

usage() {
  cat <<'EOF'
Trains a model, exports it to FP8, serves it and asks it something. Running it again resumes.

Usage: tonic-pipeline --output-dir DIR --data SOURCE (--config PRESET|FILE | --model MODEL) [FLAG...]

  --output-dir DIR    Gets the run, in DIR/run, and the export of its best checkpoint, in DIR/fp8
  --eval-data SOURCE  Report the perplexity on this, before and after FP8
  --prompt TEXT       What to ask [The meaning of life is]
  --chat              Ask it as a chat's first message
  --port N            Go on serving at this port afterwards

Every other flag goes to `tonic train`. --device and --threads also go to the later steps.

Example:
  tonic-pipeline --config tiny --data stories.txt --output-dir runs/stories --prompt "Once upon a time"
EOF
}

refuse() {
  echo "tonic-pipeline: $* (see --help)" >&2
  exit 2
}

show() {
  printf '\n$ %s\n' "$*" >&2
  "$@"
}

readonly tonic=${TONIC:-$(dirname "$(readlink -f "$0")")/tonic}
folder='' prompt='The meaning of life is' chat=false port=0
training=() scoring=() device=()

while (($# > 0)); do
  [[ $1 != --*=* ]] || set -- "${1%%=*}" "${1#*=}" "${@:2}"
  case $1 in
    --help | -h) usage && exit ;;
    --chat) chat=true ;;
    --output-dir | --eval-data | --prompt | --port | --device | --threads)
      (($# > 1)) || refuse "$1 needs a value"
      case $1 in
        --output-dir) folder=$2 ;;
        --eval-data) scoring+=(--data "$2") ;;
        --prompt) prompt=$2 ;;
        --port) port=$2 ;;
        *) device+=("$1" "$2") ;;
      esac
      shift
      ;;
    *) training+=("$1") ;;
  esac
  shift
done
[[ -n $folder ]] || refuse "--output-dir is required"
[[ $port =~ ^(0|[1-9][0-9]{0,4})$ ]] && ((port < 65536)) || refuse "--port $port is not a port"
hash curl jq

show "$tonic" train "${training[@]}" "${device[@]}" --output-dir "$folder/run"

# An export from before this run is never served: `tonic export` refuses to replace it, and says so.
[[ $folder/fp8/config.json -nt $folder/run/latest/training/state.json ]] ||
  show "$tonic" export --checkpoint "$folder/run" --quantize fp8 --output-dir "$folder/fp8" "${scoring[@]}" "${device[@]}"

serve=("$tonic" serve "$folder/fp8" --port "$port" "${device[@]}")
printf '\n$ %s\n' "${serve[*]}" >&2
: >"$folder/serve.log"
"${serve[@]}" 2>>"$folder/serve.log" &
server=$!
trap 'kill $server 2>/dev/null; wait' EXIT
until url=$(sed -n 's/^Serving .* at //p' "$folder/serve.log") && [[ -n $url ]]; do
  kill -0 $server 2>/dev/null || { cat "$folder/serve.log" >&2 && exit 1; }
  sleep 0.1
done

if $chat; then
  url+=/v1/chat/completions question='{messages: [{role: "user", content: $prompt}]}' answer='.choices[0].message.content'
else
  url+=/v1/completions question='{$prompt}' answer='$prompt + .choices[0].text'
fi
request=$(jq -cn --arg prompt "$prompt" "$question + {max_tokens: 40, temperature: 0.7, seed: 1}")
printf '\n$ curl %s --json %s\n' "$url" "${request@Q}" >&2
# The key, if there is one, stays off the command line.
curl --silent --show-error --noproxy '*' "$url" --header 'Content-Type: application/json' --data-raw "$request" \
  --header @- <<<"Authorization:${TONIC_API_KEY:+ Bearer $TONIC_API_KEY}" |
  jq -r --arg prompt "$prompt" "if .error then .error.message + \"\\n\" | halt_error(1) else $answer end"

if ((port != 0)); then
  printf '\nStill serving at %s; Ctrl-C ends it.\n' "${url%/v1/*}" >&2
  wait $server
fi
