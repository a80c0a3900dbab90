# Sourced by the other scripts. Makes .venv in the checkout, installs meshlm's locked versions there, and activates it.
# Usage: set_up EXTRAS, such as set_up dev,peers. It does nothing if that install is up to date.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

set_up() {
  local extras=${1:-} venv=$root/.venv python=${PYTHON:-python3}
  local stamp=$venv/installed-${extras:-core}.cfg
  local lock=$root/requirements.lock
  if ! cat "$root/setup.cfg" "$lock" | cmp -s - "$stamp"; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
      echo "meshlm needs Python 3.11 or later. Name one with PYTHON=/path/to/python." >&2
      exit 1
    }
    echo "Installing meshlm into $venv. This takes a few minutes, once." >&2
    [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --constraint "$lock" --editable "$root${extras:+[$extras]}" >&2 || return
    cat "$root/setup.cfg" "$lock" > "$stamp"
  fi
  export PATH=$venv/bin:$PATH
}
