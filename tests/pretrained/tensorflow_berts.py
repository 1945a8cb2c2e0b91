"""A script that has TensorFlow save a BERT as the Model Garden and TF-Hub do, with what it computes.

It needs only TensorFlow. Each folder is then exported, or its refusal is noted, as that needs it too.
"""

import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import meshloom as ml

FOLDER = Path(sys.argv[1])
IDS = json.loads(sys.argv[2])
VOCAB = FOLDER / "cased_vocab.txt"
EMBED, HEADS, HEAD, MLP = 8, 2, 4, 12
RANDOM = np.random.default_rng(0)
# The variables' scopes: now, in TF-Hub's first release for TensorFlow 2, and in the original BERT.
NAMES = {
    "words": ("word_embeddings/embeddings", "word_embeddings/embeddings", "embeddings/word_embeddings"),
    "positions": (
        "position_embedding/embeddings",
        "embedding_postprocessor/position_embeddings",
        "embeddings/position_embeddings",
    ),
    "types": (
        "type_embeddings/embeddings",
        "embedding_postprocessor/type_embeddings",
        "embeddings/token_type_embeddings",
    ),
    "norm": ("embeddings/layer_norm", "embedding_postprocessor/layer_norm", "embeddings/LayerNorm"),
    "layer": ("transformer/layer_", "encoder/layer_", "encoder/layer_"),
    "attention": ("self_attention", "self_attention", "attention/self"),
    "attended": ("self_attention/attention_output", "self_attention_output", "attention/output/dense"),
    "attention norm": (
        "self_attention_layer_norm",
        "self_attention_layer_norm",
        "attention/output/LayerNorm",
    ),
    "up": ("intermediate", "intermediate", "intermediate/dense"),
    "down": ("output", "output", "output/dense"),
    "mlp norm": ("output_layer_norm", "output_layer_norm", "output/LayerNorm"),
    "pooler": ("pooler_transform", "pooler_transform", "pooler/dense"),
}
GARDEN, FIRST_HUB, ORIGINAL = range(3)


class Bert(tf.Module):
    def __init__(self, naming, *, tanh_gelu=True):
        super().__init__()
        self.weights = {}
        self._naming = naming
        self._tanh_gelu = tanh_gelu

    def __call__(self):
        """The pooled output for IDS."""
        scope = ("", "bert_model/", "bert/")[self._naming]
        name = {key: each[self._naming] for key, each in NAMES.items()}
        x = tf.gather(self.weight(scope + name["words"], 131, EMBED), IDS)
        x += self.weight(scope + name["positions"], 32, EMBED)[: len(IDS)]
        x += self.weight(scope + name["types"], 2, EMBED)[0]
        x = self.norm(x, scope + name["norm"])
        for number in range(2):
            layer = f"{scope}{name['layer']}{number}/"
            attended = self.attend(x, layer + name["attention"])
            x = self.norm(
                x + self.dense(attended, layer + name["attended"], EMBED), layer + name["attention norm"]
            )
            wide = tf.nn.gelu(self.dense(x, layer + name["up"], MLP), approximate=self._tanh_gelu)
            x = self.norm(x + self.dense(wide, layer + name["down"], EMBED), layer + name["mlp norm"])
        return tf.tanh(self.dense(x[:1], scope + name["pooler"], EMBED))

    def attend(self, x, scope):
        is_flat = self._naming == ORIGINAL
        sizes = (EMBED,) if is_flat else (HEADS, HEAD)
        query, key, value = (
            tf.reshape(self.dense(x, f"{scope}/{part}", *sizes), (-1, HEADS, HEAD))
            for part in ("query", "key", "value")
        )
        scores = tf.einsum("qhd,khd->hqk", query, key)
        with tf.name_scope(f"{scope}/"):
            scores = tf.raw_ops.Mul(x=scores, y=HEAD**-0.5)  # What tf.multiply was in TensorFlow 1.
        attended = tf.einsum("hqk,khd->qhd", tf.nn.softmax(scores), value)
        return tf.reshape(attended, (len(IDS), *sizes))

    def dense(self, x, name, *outputs):
        kernel = self.weight(f"{name}/kernel", *x.shape[1:], *outputs)
        return tf.tensordot(x, kernel, len(x.shape) - 1) + self.weight(f"{name}/bias", *outputs)

    def norm(self, x, name):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        x = (x - mean) * tf.math.rsqrt(variance + 1e-12)
        return x * self.weight(f"{name}/gamma", EMBED) + self.weight(f"{name}/beta", EMBED)

    def weight(self, name, *shape):
        if name not in self.weights:
            self.weights[name] = tf.Variable(RANDOM.normal(0, 0.5, shape).astype("f4"), name=name)
        return self.weights[name]


def classify(bert, name="sentence_prediction/logits"):
    return bert.dense(bert(), name, 3)[0]


def save_checkpoint(name, **objects):
    tf.train.Checkpoint(**objects).save(FOLDER / name / "ckpt")
    (FOLDER / name / "vocab.txt").write_text(VOCAB.read_text())


def garden_checkpoint():
    bert = Bert(GARDEN)
    logits = classify(bert)
    moments = [tf.Variable(each, name=f"Adam/m/{name}") for name, each in bert.weights.items()]
    save_checkpoint("checkpoint", model=bert, optimizer=tf.train.Checkpoint(moments=moments))
    sizes = {"hidden_size": EMBED, "num_attention_heads": HEADS, "intermediate_size": MLP}
    config = sizes | {"num_hidden_layers": 2, "vocab_size": 131, "max_position_embeddings": 32}
    (FOLDER / "checkpoint/bert_config.json").write_text(json.dumps(config | {"hidden_act": "gelu"}))
    return logits.numpy()


def saved_model(name, bert):
    logits = classify(bert, "output")
    bert.serve = tf.function(lambda: classify(bert, "output"), input_signature=[], autograph=False)
    bert.vocab_file = tf.saved_model.Asset(str(VOCAB))
    bert.do_lower_case = tf.Variable(False)
    tf.saved_model.save(bert, str(FOLDER / name))
    return logits.numpy()


def module_of_tensorflow_1():
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        bert = Bert(ORIGINAL)
        logits = tf.linalg.matvec(bert.weight("output_weights", 3, EMBED), bert()[0])
        logits += bert.weight("output_bias", 3)
        session.run(v1.global_variables_initializer())
        outputs = {"do_lower_case": v1.saved_model.build_tensor_info(tf.constant(False))}
        builder = v1.saved_model.Builder(str(FOLDER / "module"))
        builder.add_meta_graph_and_variables(
            session,
            [],
            {"tokenization_info": v1.saved_model.build_signature_def(outputs=outputs)},
            assets_collection=[tf.constant(str(VOCAB))],
        )
        builder.save()
        return session.run(logits)


def other_models():
    for name, extra in (
        ("gated", "transformer/layer_1/gate/kernel"),
        ("narrow", "embedding_projection/kernel"),
    ):
        bert = Bert(GARDEN)
        bert()
        bert.weight(extra, EMBED, EMBED)
        save_checkpoint(name, model=bert)
    first, second = Bert(GARDEN), Bert(GARDEN)
    first()
    second()
    save_checkpoint("two", query=first, passage=second)
    save_checkpoint("norm_first", model=first)
    (FOLDER / "norm_first/params.yaml").write_text("encoder:\n  bert:\n    norm_first: true\n")
    save_checkpoint("no_bert", kernel=tf.Variable([1.0]))


expected = {
    "checkpoint": garden_checkpoint(),
    "saved_model": saved_model("saved_model", Bert(GARDEN)),
    "first_saved_model": saved_model("first_saved_model", Bert(FIRST_HUB, tanh_gelu=False)),
    "module": module_of_tensorflow_1(),
}
np.savez(FOLDER / "logits.npz", **expected)
other_models()
for model in [each for each in FOLDER.iterdir() if each.is_dir()]:
    try:
        ml.export(model, FOLDER / "exports" / model.name)
    except ml.InputError as error:
        (model / "refusal.txt").write_text(str(error))
with tf.io.TFRecordWriter(str(FOLDER / "records"), "ZLIB") as writer:
    for number in range(3):
        texts = {"de": f"Tür {number}", "en": f"door {number}"}
        example = tf.train.Example()
        for language, text in texts.items():
            example.features.feature[language].bytes_list.value.append(text.encode())
        writer.write(example.SerializeToString())
