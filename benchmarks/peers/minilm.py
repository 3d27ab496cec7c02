"""MiniLM with a logistic regression, on the two lists of texts and labels that stdin has."""

import json
import statistics
import sys
import time

from sentence_transformers import SentenceTransformer
from sklearn.linear_model import LogisticRegressionCV

train, test = json.load(sys.stdin)
encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
texts, labels = zip(*train, strict=True)
regression = LogisticRegressionCV(scoring="neg_log_loss", max_iter=1000)
regression.fit(encoder.encode(list(texts)), labels)
cases, times = [], []
for text, label in test:
    began = time.perf_counter()
    [found] = regression.predict_proba(encoder.encode([text]))
    times.append(time.perf_counter() - began)
    cases.append((float(found.max()), bool(regression.classes_[found.argmax()] == label)))
print(json.dumps({"cases": cases, "seconds": statistics.median(times)}))
