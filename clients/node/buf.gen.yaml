version: v2
clean: true
inputs:
  - directory: ../../proto
    paths: [../../proto/marl/v1/play.proto, ../../proto/marl/v1/simulator.proto]
plugins:
  - local: protoc-gen-es
    out: src/gen
    include_imports: true
    opt: [target=ts, import_extension=js]
