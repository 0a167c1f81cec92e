"""The loop of `OnlineLearner`, compiled apart from the passes that it calls, and only when it is first used."""
