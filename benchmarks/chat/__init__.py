"""Chat and vision-language models from no data, scored by loops that the tool does not share."""
