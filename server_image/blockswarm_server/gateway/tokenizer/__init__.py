"""The model's tokenizer and chat template, which run in processes beside the gateway.

`pool` is the gateway's side. `worker` is the other, and only it imports transformers. `messages` is what they exchange.
"""
