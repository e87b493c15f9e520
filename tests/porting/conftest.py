collect_ignore = ["make_keras2_fixtures.py"]  # It runs in an environment that has TensorFlow.
