"""Building graphs: the expression language of the rules, control flow, cloning and barriers."""
