"""A language model's own loss, without its whole logits, which are a step's largest tensor.

For the length of a pass, the head returns logits that are not computed yet (`head.py`). They note
what the model does to each element, such as a cap or a cast, in a formula (`deferred.py`). When
`cross_entropy` gets them, it takes the rows that have a label, a part of the vocabulary at a time
(`cross_entropy.py`). Any other use computes them, so the model cannot tell the difference.
`tables.py` spares a micro-batch the gradient of a whole table, at either end of the model.
"""
