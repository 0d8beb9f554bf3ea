"""Other ways to compute a part of a graph, where no layout would spread it as it is written.

Each is a rewrite into plain operations, so the search lays it out like any other code. An algorithm
for one primitive is instead a factor of its rule.
"""
