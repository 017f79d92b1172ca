# Installs and finds the pinned environments of tools/envs. Sourced by ./dev, which sets $root.

cache=${SHARDWRIGHT_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/shardwright}

# Installs environment file $1 at prefix $2 with py-rattler, for machines that have no conda.
install_with_rattler() {
  local site=$cache/py-rattler-0.30.0 pip=(python3 -m pip)
  if [[ ! -d $site ]]; then
    if ! python3 -m pip --version >/dev/null 2>&1; then
      python3 -m venv "$cache/pip" || die "needs micromamba, mamba, conda, or Python 3 with pip or venv"
      pip=("$cache/pip/bin/python" -m pip)
    fi
    rm -rf "$site.partial"
    "${pip[@]}" install --quiet --target "$site.partial" py-rattler==0.30.0 || return
    mv "$site.partial" "$site"
  fi
  PYTHONPATH=$site python3 "$root/tools/install_env.py" "$1" "$2" "$cache/packages"
}

install_env() {
  local tool
  for tool in micromamba mamba conda; do
    if command -v "$tool" >/dev/null; then
      local specs
      mapfile -t specs < <(sed -n 's/^  - //p' "$1")
      "$tool" create --yes --quiet --prefix "$2" --override-channels --channel conda-forge "${specs[@]}"
      return
    fi
  done
  install_with_rattler "$1" "$2"
}

# Prints prefix $1, which the rest of the arguments install if it is not complete.
installed() {
  local prefix=$1
  shift
  if [[ ! -e $prefix/.complete ]]; then
    mkdir -p "$cache/envs"
    (
      if command -v flock >/dev/null; then flock 9; fi
      [[ -e $prefix/.complete ]] && exit
      echo "dev: installing $prefix"
      rm -rf "$prefix"
      "$@" "$prefix" && touch "$prefix/.complete"
    ) 9>"$prefix.lock" >&2 </dev/null || die "could not install $prefix"
  fi
  echo "$prefix"
}

# Prints the prefix of environment $1. It is named after the pins, so a changed file gets a new one.
env_prefix() {
  local file=$root/tools/envs/$1.yml
  installed "$cache/envs/$1-$(sed -n 's/^  - //p' "$file" | sha256sum | cut -c1-10)" install_env "$file"
}

# The interpreter of NAME.txt is that of NAME_python.yml if there is one, and else of python.yml.
install_venv() {
  local interpreter=python
  if [[ -e ${1%.txt}_python.yml ]]; then interpreter=$(basename "$1" .txt)_python; fi
  "$(env_prefix "$interpreter")/bin/python" -m venv "$2" && "$2/bin/pip" install --quiet --no-compile -r "$1"
}

# The same, for packages from PyPI.
venv_prefix() {
  local file=$root/tools/envs/$1.txt
  installed "$cache/envs/$1-$(grep -v '^#' "$file" | sha256sum | cut -c1-10)" install_venv "$file"
}
