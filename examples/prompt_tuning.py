"""Tunes prompts and a linear head to tell praise from complaints, with transformers' Trainer.

Start a swarm, set BLOCKSWARM_URL and BLOCKSWARM_TOKEN, and run: python examples/prompt_tuning.py
"""

import argparse
import itertools
import random

from transformers import AutoTokenizer, Trainer, TrainingArguments, set_seed

from blockswarm import AutoDistributedModelForSequenceClassification, Swarm

LABELS = {0: "complaint", 1: "praise"}
THINGS = ["film", "hotel room", "soup", "concert", "new phone", "train ride", "book", "service"]
WORDS = {
    0: ["dreadful", "a waste of money", "boring", "disappointing", "terrible", "worse than I feared"],
    1: ["wonderful", "worth every penny", "delightful", "excellent", "superb", "better than I hoped"],
}
FORMS = ["The {thing} was {word}.", "Honestly, I found the {thing} {word}."]


def reviews(tokenizer):
    rows = [
        {**tokenizer(form.format(thing=thing, word=word)), "labels": label}
        for label, words in WORDS.items()
        for thing, word, form in itertools.product(THINGS, words, FORMS)
    ]
    random.shuffle(rows)
    return rows[32:], rows[:32]


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", default="tuned-classifier", help="where the prompts and the head are saved")
    args = parser.parse_args()
    set_seed(0)

    swarm = Swarm()
    name = swarm.info().name
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoDistributedModelForSequenceClassification.from_pretrained(
        name, swarm=swarm, tuning_mode="deep_ptune", pre_seq_len=8, id2label=LABELS, pad_token_id=tokenizer.pad_token_id
    )
    train, held_out = reviews(tokenizer)
    settings = TrainingArguments(
        args.output,
        max_steps=args.steps,
        learning_rate=1e-2,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=32,
        eval_strategy="steps",
        eval_steps=10,
        eval_on_start=True,
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    trainer = Trainer(
        model,
        settings,
        train_dataset=train,
        eval_dataset=held_out,
        processing_class=tokenizer,
        compute_metrics=accuracy,
    )
    trainer.train()
    trainer.save_model()
    print(f"held-out accuracy {trainer.evaluate()['eval_accuracy']:.2f}; saved in {args.output}")


if __name__ == "__main__":
    main()
