from itertools import groupby

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from lamella.data import DataOptions, prepare

PREPARE_KEYWORDS = {"task", "vocab_size", "max_length", "label_names", "pack", "predict", "eval_data"}


def prepared(data, tokenizer, **settings):
    keywords = {name: settings.pop(name) for name in PREPARE_KEYWORDS & settings.keys()}
    return prepare(data, tokenizer, DataOptions(**settings), **keywords)


def rows_of(data, tokenizer, **settings):
    return prepared(data, tokenizer, **settings).train


def examples(data, tokenizer, **settings):
    return list(rows_of(data, tokenizer, **settings).examples())


def whole_batch(rows):
    return rows.collate([rows[index] for index in range(len(rows))])


def learned(example, tokenizer):
    """The text of each run of learned tokens."""
    runs = groupby(example["labels"], lambda label: label != -100)
    return [tokenizer.decode(list(labels)) for is_learned, labels in runs if is_learned]


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat(*contents):
    return {"messages": [(assistant if turn % 2 else user)(content) for turn, content in enumerate(contents)]}


def merging_tokenizer(prefix_space=False):
    """A BPE that knows "Hello" as one token and adds BOS. With `prefix_space` it acts like SentencePiece."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(["Hello Hello there\n\n", "Answer: yes"], trainer)
    bos = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), bos])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")
