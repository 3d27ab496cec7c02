"""Jobs that run in other environments, where torch is and okazu is not.

They import each other relatively, and nothing else of okazu.
"""


class Refusal(Exception):
    """The input is at fault, and the message says how to mend it."""
