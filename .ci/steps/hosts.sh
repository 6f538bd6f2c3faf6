# Runs multi-process jobs on the stand-in plugin, under Open MPI.
if ! command -v mpirun > /dev/null; then
    as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends openmpi-bin > /dev/null
fi
tests/hosts/run
