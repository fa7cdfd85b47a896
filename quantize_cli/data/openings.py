"""How a language model's own samples begin. Each row is a kind of text that users give it."""

from collections.abc import Sequence
from typing import NamedTuple


class Genre(NamedTuple):
    name: str
    share: float
    openings: Sequence[str]
    is_chat: bool = False
    """Whether an opening is a user's turn, to go through the chat template."""


_QUESTIONS = """\
Why is the sky blue?
Write a short email that moves tomorrow's meeting to Friday.
A train covers 180 km in 2.5 hours. What is its mean speed? Show the steps.
Write a Python function that merges two sorted lists.
Give me a recipe for a quick vegetarian dinner.
Tell me a story about a lighthouse keeper.
What caused the First World War?
I can't sleep before exams. What should I do?
Compare renting a flat with buying one, in a table.
Return a JSON object that describes three planets.
Translate into French: The museum is closed on Mondays.
Solve 3x + 7 = 25, and check the result.
Plan a weekend in Lisbon.
Write a poem about the first snow.
How do vaccines work?
Fix the grammar: me and him goes to the shop yesterday.
¿Qué me recomiendas para aprender a cocinar?
Erkläre mir bitte, wie ein Kühlschrank funktioniert.
My SQL query is slow. How do I find out why?
请介绍一下你自己。
Hi! How are you today?
Quels sont les avantages du vélo en ville ?
List five questions to ask in a job interview.
What is the difference between a stock and a bond?"""

_PROSE = """\
The town was founded in 1823 by
Officials said on Tuesday that
She opened the door and
Abstract. We study the
In the second half of the match,
The album, released in 1997,
Shares of the company fell
I bought this last month, and
Photosynthesis is the process
Section 4. The tenant shall
Born in a small village, he
"Where have you been?" asked
Preheat the oven to
Patients with type 2 diabetes
During the war, the fleet
Theorem 2. Let n be
The film received mixed reviews
The river rises in the
lol so yesterday my roommate
Philosophers have long argued"""

_CODE = (
    "import os\nimport sys\n\n\ndef ",
    "#include <stdio.h>\n#include <stdlib.h>\n\n",
    "class Parser:\n    def __init__(self,",
    "const express = require('express');\n",
    "    def _update(self, key, value):\n        if",
    "package com.example;\n\nimport java.util",
    "SELECT o.id, c.name\nFROM",
    "import numpy as np\nimport pandas as pd\n\n",
    "use std::collections::HashMap;\n\n",
    "#!/bin/bash\nset -e\n",
    '<!DOCTYPE html>\n<html lang="en">\n',
    "        try:\n            result = self.",
    'package main\n\nimport (\n\t"fmt"\n',
    '{\n  "name": "',
    'def load(path, mode="r"):\n    """',
    "export function useSearch(",
    "template <typename T>\nclass",
    "version: '3'\nservices:\n",
    "static int read_header(struct",
    "\\documentclass{article}\n",
)

_LANGUAGES = """\
El gobierno anunció ayer que
Die Stadt liegt im Süden des Landes und
Au début du siècle dernier, la
中国的历史非常悠久，
Вчера вечером мы долго говорили о том, что
La città è conosciuta soprattutto per
日本では、毎年春になると
Segundo os pesquisadores, a
Am nächsten Morgen wusste sie nicht, ob
Era una tarde de verano cuando
Selon les chercheurs, il est possible de
近年来，随着科技的发展，
Город расположен на берегу реки и
De regering heeft besloten dat
تعتبر المدينة من أهم
한국의 전통 음식은
W ostatnich latach coraz więcej
भारत एक विशाल देश है और
Türkiye'nin en büyük şehri olan
Trong những năm gần đây,
Pemerintah mengumumkan bahwa
La ley establece que los ciudadanos
Nach Angaben der Polizei wurde
Le projet de loi prévoit que les
根据有关规定，任何单位和个人
Учёные установили, что
Quando tornò a casa, trovò
私は昨日、友達と一緒に
O Brasil é um país que
Україна розташована у
Under de senaste åren har
Η ιστορία της πόλης
ประเทศไทยเป็นประเทศที่
בשנים האחרונות
Praha je hlavní město a
ایران کشوری است که"""  # noqa: RUF001

GENRES = (
    Genre("chats", 0.25, _QUESTIONS.split("\n"), is_chat=True),
    Genre("prose", 0.2, _PROSE.split("\n")),
    Genre("code", 0.2, _CODE),
    Genre("other languages", 0.35, _LANGUAGES.split("\n")),
)

ABOUT_PICTURES = (
    "Describe this image.",
    "What is happening in this picture?",
    "Can you describe this image in detail?",
    "What colours stand out, and where?",
    "Write a short caption for this photo.",
    "List the things that you can see.",
    "Where might this have been taken, and why do you think so?",
    "Is there any text in the image? What else does it show?",
)
