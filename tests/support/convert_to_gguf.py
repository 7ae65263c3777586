"""Runs llama.cpp's converter on tiny checkpoints. It brings a `gguf` package of its own, so it needs its own process.

Arguments: the converter's folder, and a JSON list of [folder, file, type, options].
"""

import json
import sys
from pathlib import Path


def main(source, jobs):
    sys.path[:1] = [source, f"{source}/gguf-py"]
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    for folder, file, kind, options in jobs:
        config = ModelBase.load_hparams(Path(folder), False)
        model_class = get_model_class(get_model_architecture(config, ModelType.TEXT))
        model_class.no_mtp = True
        model = model_class(Path(folder), gguf.LlamaFileType[kind], Path(file), eager=True, **options)
        # It knows tokenizers by their checksums, and expects one kind for each family.
        inner = getattr(model, "impl", model)
        inner.get_vocab_base_pre = lambda tokenizer: "gpt-2"
        inner.set_vocab = inner._set_vocab_gpt2
        model.write()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
