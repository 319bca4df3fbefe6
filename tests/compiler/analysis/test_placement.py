from support import LOCAL, compile_model, nodes, parse


def place(node, stage, sharded=()):
    entry = node.device_configurations.add(configuration_id="pair", pipeline_stage=stage)
    for name in sharded:
        spec = entry.sharding_spec.add(tensor_name=name, device=[0, 1])
        spec.sharded_dim.add(axis=0).simple_sharding.add(num_shards=2)


def configured(text):
    model = parse(text, ir_version=11)
    model.configuration.add(name="pair", num_devices=2)
    return model


def sharded(node):
    return [spec.tensor_name for entry in node.device_configurations for spec in entry.sharding_spec]


def test_backward_nodes_inherit_metadata_sharding_and_mirrored_stages():
    source = configured(
        "g (float[2] x) => (float[2] y) { [a] t = Exp(x)  [b] u = Sin(t)  [c] y = Mul(u, t) }"
    )
    for stage, node in enumerate(source.graph.node):
        place(node, stage, ["x"] if stage == 0 else [])
        node.metadata_props.add(key="layer", value=node.name)
    found = {node.name: node for node in nodes(compile_model(source))}
    stages = {name: node.device_configurations[0].pipeline_stage for name, node in found.items()}
    assert [stages[name] for name in ("c/grad/Mul", "b/grad/Cos", "t/GradSum", "a/grad/Mul")] == [2, 3, 4, 4]
    assert [entry.value for entry in found["t/GradSum"].metadata_props] == ["a"]
    assert (sharded(found["a"]), sharded(found["a/grad/Mul"])) == (["x"], ["x_grad"])


def test_a_saved_port_is_sharded_like_the_tensor_inside():
    source = configured(
        f"""g (float[2] x) => (float[2] y) {{ y = local.F(x) }}
        {LOCAL} F (a) => (c) {{ b = Exp(a)  c = Sin(b) }}"""
    )
    place(source.functions[0].node[0], 0, ["b"])
    forward, backward = compile_model(source).graph.node
    assert sharded(forward) == sharded(backward) == [forward.output[1]]
