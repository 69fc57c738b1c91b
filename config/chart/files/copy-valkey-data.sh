# Copies the running Valkey's data into the working directory, which is the new pod's volume. The
# old pod serves until the new one is ready, and the routers then restore what changed meanwhile.
# SOURCE_HOST and SOURCE_PORT are the Service's. MAX_RESPONSE_RECORDS bounds the records that it copies.
run_cli() { timeout 120 valkey-cli -h "$SOURCE_HOST" -p "$SOURCE_PORT" "$@"; }
is_source_up() { [ "$(timeout 2 valkey-cli -h "$SOURCE_HOST" -p "$SOURCE_PORT" ping 2>&1)" = PONG ]; }

if [ -e appendonlydir ]; then
  while is_source_up; do
    echo "This volume has data and may be in use. Delete the other Valkey pod to continue."
    sleep 2
  done
  exit 0
fi

# A new pod's network policy can take some seconds to apply.
for _ in $(seq 15); do
  if is_source_up; then
    # Version 0.2.0 let these records fill the memory, which would leave no room for new ones.
    run_cli --scan --pattern 'inferlane:response:*' | tail -n "+$((MAX_RESPONSE_RECORDS + 1))" |
      xargs -r valkey-cli -h "$SOURCE_HOST" -p "$SOURCE_PORT" unlink >/dev/null
    # With appendonly on, Valkey ignores dump.rdb, but it loads a snapshot under this name.
    run_cli --rdb snapshot.tmp && mv snapshot.tmp appendonly.aof && exit 0
  fi
  sleep 1
done
echo "Nothing was copied from $SOURCE_HOST. The routers will restore the balances that they know."
