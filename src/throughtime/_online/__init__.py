"""`OnlineLearner`: one rule, run by a compiled loop or by an ordinary one."""
