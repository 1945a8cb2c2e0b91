"""A script that has tf-models-official save each of its BERTs, with what it computes for some ids."""

import json
import os
import shutil
import sys
from pathlib import Path

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
import tf_keras
from official.legacy.bert import bert_models, configs, export_tfhub
from official.modeling import activations
from official.nlp import optimization
from official.nlp.modeling import layers, models, networks
from official.nlp.tools import export_tfhub_lib

FOLDER = Path(sys.argv[1])
VOCAB = str(FOLDER / "cased_vocab.txt")
IDS = np.array([json.loads(sys.argv[2])], "i4")
LENGTH = IDS.shape[1]
INPUTS = {"input_word_ids": IDS, "input_mask": np.ones_like(IDS), "input_type_ids": np.zeros_like(IDS)}
MASKED = INPUTS | {"masked_lm_positions": np.arange(LENGTH, dtype="i4")[None]}
CONFIG = configs.BertConfig(131, 16, 2, 4, 24, max_position_embeddings=32, type_vocab_size=2)
RANDOM = np.random.default_rng(0)


def randomised(model):
    for variable in model.trainable_variables:
        variable.assign(RANDOM.normal(0, 0.5, variable.shape))
    return model


def stepped(optimizer, model):
    optimizer.apply_gradients([(tf.ones_like(each), each) for each in model.trainable_variables])
    return optimizer


def expect(name, **outputs):
    """By the names of the outputs in `transformers`."""
    np.savez(FOLDER / f"{name}.npz", **outputs)


def save(name, *, with_config, **objects):
    prefix = tf.train.Checkpoint(**objects).save(FOLDER / name / "ckpt")
    shutil.copy(VOCAB, FOLDER / name / "vocab.txt")
    if with_config:
        (FOLDER / name / "bert_config.json").write_text(CONFIG.to_json_string())
    return prefix


def of_legacy_bert():
    model, encoder = bert_models.classifier_model(CONFIG, 3, LENGTH)
    optimizer = stepped(optimization.create_optimizer(1e-3, 10, 0), randomised(model))
    save("classifier", with_config=True, model=model, optimizer=optimizer)
    expect("classifier", logits=model(list(INPUTS.values())))

    model, _ = bert_models.squad_model(CONFIG, LENGTH)
    optimizer = stepped(tf_keras.optimizers.Adam(), randomised(model))
    save("squad", with_config=True, model=model, optimizer=optimizer)
    starts, ends = model(list(INPUTS.values()))
    expect("squad", start_logits=starts, end_logits=ends)

    whole, encoder, model = bert_models.pretrain_model(
        CONFIG, LENGTH, LENGTH, return_core_pretrainer_model=True
    )
    outputs = randomised(model)(list(MASKED.values()))
    save("pretrainer", with_config=True, model=whole)
    expect(
        "pretrainer",
        prediction_logits=outputs["masked_lm"],
        seq_relationship_logits=outputs["classification"],
    )

    prefix = save("encoder", with_config=True, encoder=encoder)
    export_tfhub.export_bert_tfhub(CONFIG, prefix, str(FOLDER / "hub"), VOCAB, False)
    hidden, pooled = encoder(list(INPUTS.values()))
    for name in ("encoder", "hub"):
        expect(name, last_hidden_state=hidden, pooler_output=pooled)

    model, _ = bert_models.classifier_model(CONFIG, 3, LENGTH, hub_module_url=str(FOLDER / "hub"))
    save("classifier_on_hub", with_config=True, model=randomised(model))
    expect("classifier_on_hub", logits=model(INPUTS))


def of_nlp_tasks():
    def encoder():
        return networks.BertEncoderV2(131, 16, 2, 4, 32, 2, 24)

    head = layers.ClassificationHead(16, 2, name="next_sentence")
    model = models.BertPretrainerV2(encoder(), activations.gelu, classification_heads=[head])
    model(MASKED)
    outputs = randomised(model)(MASKED)
    prefix = save("pretrainer_v2", with_config=False, model=model, **model.checkpoint_items)
    expect(
        "pretrainer_v2",
        prediction_logits=outputs["mlm_logits"],
        seq_relationship_logits=outputs["next_sentence"],
    )

    hub = str(FOLDER / "hub_with_mlm")
    export_tfhub_lib.export_model(
        hub,
        bert_config=CONFIG,
        model_checkpoint_path=prefix,
        with_mlm=True,
        vocab_file=VOCAB,
        do_lower_case=False,
    )
    expect("hub_with_mlm", logits=tf.saved_model.load(hub).mlm(MASKED)["mlm_logits"])

    model = randomised(models.BertClassifier(encoder(), 3, use_encoder_pooler=False))
    save("classifier_v2", with_config=False, model=model, **model.checkpoint_items)
    expect("classifier_v2", logits=model(INPUTS))

    model = randomised(models.BertTokenClassifier(encoder(), 2))
    save("tagger", with_config=False, model=model, **model.checkpoint_items)
    expect("tagger", logits=model(INPUTS)["logits"])


of_legacy_bert()
of_nlp_tasks()
