"""The TFLite writer: its graph, its rules and its serializer."""
