# Sourced by the other scripts. Makes .venv in the checkout, installs the locked versions there, and activates it.
# Usage: set_up EXTRAS, such as set_up dev,peers. It does nothing if an install with those is up to date.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

set_up() {
  local extras=${1:-} venv=$root/.venv python=${PYTHON:-python3} lock=$root/requirements.lock stamp
  for stamp in "$venv"/installed-*"$extras"*.cfg; do
    if cat "$root/setup.cfg" "$lock" | cmp -s - "$stamp"; then
      export PATH=$venv/bin:$PATH
      return
    fi
  done
  "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
    echo "meshlm needs Python 3.11 or later. Name one with PYTHON=/path/to/python." >&2
    exit 1
  }
  echo "Installing meshlm into $venv. This takes a few minutes, once." >&2
  [ -x "$venv/bin/pip" ] || "$python" -m venv "$venv"
  "$venv/bin/python" -m pip install --quiet --constraint "$lock" --editable "$root${extras:+[$extras]}" >&2 || return
  cat "$root/setup.cfg" "$lock" > "$venv/installed-${extras:-core}.cfg"
  export PATH=$venv/bin:$PATH
}
