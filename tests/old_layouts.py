"""A T5 of `transformers`, written as T5X and Mesh TensorFlow would have stored it."""

import subprocess

import msgpack
import numpy as np
import tensorstore


def _layers(model):
    for side in ("encoder", "decoder"):
        for number, block in enumerate(getattr(model, side).block):
            for place, layer in enumerate(block.layer):
                ((kind, inner), _, _) = layer.named_children()
                matrices = {
                    name: _matrix(part) for name, part in inner.named_children() if hasattr(part, "weight")
                }
                yield side, number, place, kind, matrices, _matrix(layer.layer_norm)


def _matrix(layer):
    return np.ascontiguousarray(layer.weight.detach().numpy().T)


def _is_untied(model):
    return model.lm_head.weight is not model.shared.weight


def write_t5x(model, folder):
    """Vectors lie in the msgpack file, and matrices in zarr folders of two chunks."""
    found = {"token_embedder/embedding": _matrix(model.shared).T}
    found |= {"decoder/logits_dense/kernel": _matrix(model.lm_head)} if _is_untied(model) else {}
    parts = {"q": "query", "k": "key", "v": "value", "o": "out"}
    for side, number, _, kind, matrices, scale in _layers(model):
        own = "attention" if side == "encoder" else "self_attention"
        name, norm = {
            "SelfAttention": (own, own),
            "EncDecAttention": ("encoder_decoder_attention", "cross_attention"),
            "DenseReluDense": ("mlp", "mlp"),
        }[kind]
        if "relative_attention_bias" in matrices:
            found[f"{side}/relpos_bias/rel_embedding"] = matrices.pop("relative_attention_bias")
        found |= {f"{side}/layers_{number}/{name}/{parts.get(k, k)}/kernel": v for k, v in matrices.items()}
        found[f"{side}/layers_{number}/pre_{norm}_layer_norm/scale"] = scale
        found[f"{side}/{side}_norm/scale"] = _matrix(getattr(model, side).final_layer_norm)

    folder = folder / "checkpoint_7"
    tree = {}
    for path, value in found.items():
        *parents, leaf = path.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        if value.ndim == 1:
            node[leaf] = msgpack.ExtType(1, msgpack.packb([value.shape, "float32", value.tobytes()]))
            continue
        name = f"target.{path.replace('/', '.')}"
        chunks = [-(-len(value) // 2), value.shape[1]]
        metadata = {"shape": list(value.shape), "chunks": chunks, "compressor": {"id": "gzip", "level": 1}}
        spec = {"driver": "zarr", "dtype": "float32", "metadata": metadata}
        tensorstore.open(spec | {"kvstore": f"file://{folder / name}"}, create=True).result()[...] = value
        node[leaf] = spec | {"kvstore": {"driver": "gfile", "path": f"{name}/"}}
    (folder / "checkpoint").write_bytes(
        msgpack.packb({"version": 3, "optimizer": {"target": tree, "state": {}}})
    )
    return folder


_SAVE = """
import sys, numpy as np, tensorflow.compat.v1 as tf
values = np.load(f"{sys.argv[1]}/values.npz")
tf.train.Saver({name: tf.Variable(values[name]) for name in values}).save(None, f"{sys.argv[1]}/model.ckpt-7")
"""


def through_mesh_tensorflow(model, folder, python):
    """The export that `python`, which has TensorFlow, makes of the checkpoint."""
    norm, last = ("rms_norm", "rms_norm") if _is_untied(model) else ("layer_norm", "final_layer_norm")
    found = {"shared/embedding": _matrix(model.shared).T, "shared/embedding_slot_vr": [0.0], "global_step": 7}
    found |= {"decoder/logits/kernel": _matrix(model.lm_head)} if _is_untied(model) else {}
    for side, number, place, kind, matrices, scale in _layers(model):
        layer = f"{side}/block_{number:03}/layer_{place:03}"
        kernel = "/kernel" * (kind == "DenseReluDense")
        found |= {f"{layer}/{kind}/{name}{kernel}": value for name, value in matrices.items()}
        found[f"{layer}/{norm}/scale"] = scale
        found[f"{side}/{last}/scale"] = _matrix(getattr(model, side).final_layer_norm)
    folder.mkdir()
    np.savez(folder / "values.npz", **found)
    for arguments in (
        ["-c", _SAVE, folder],
        ["-m", "meshloom", "export", folder, "--out", folder / "export"],
    ):
        done = subprocess.run([python, *arguments], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        assert "notice" not in done.stderr
    return folder / "export"
