"""Model-written prompts in ordinary English. Random words would make a model repeat itself, and flatter speculation."""

LETTER = """Dear Ms. Alvarez,

Thank you for your order of twelve oak chairs, which we recieved on Monday. The workshop will finish them by the end \
of March, and our driver will call you the day before delivery. Please make sure that someone is at home to sign for \
them. If the colour of the wood does not match your table, we will take the chairs back and stain them again at no \
cost. The invoice is enclosed, and payment is due within thirty days.

Kind regards,
Thomas Reed"""
CODE = '''def summarise(orders):
    """Return the number of paid orders and their average price."""
    total = 0
    count = 0
    for order in orders:
        if order["status"] != "paid":
            continue
        total += order["price"] * order["quantity"]
        count += 1
    if count == 0:
        return {"count": 0, "average": None}
    return {"count": count, "average": round(total / count, 2)}'''
REPORT = """The town council met on Tuesday evening to discuss the old bridge over the river. Engineers have found \
cracks in two of its five arches, and heavy lorries have been banned from crossing since November. Repairs would cost \
about four million pounds and take eighteen months. Several shop owners said that a long closure would ruin their \
trade. The mayor promised that a footpath will stay open throughout the work, and a final vote is expected in June."""
CONFIG = """{
  "name": "inventory-service",
  "host": "inventory.internal",
  "port": 8080,
  "database": {"engine": "postgres", "pool_size": 10, "timeout_seconds": 30},
  "logging": {"level": "info", "format": "json", "keep_days": 14},
  "features": ["search", "export", "alerts"]
}"""
NOTES = """Present: Priya, Marco and Helen. The launch went well, apart from a slow checkout page.
Action items:
- Priya will profile the checkout page and report the three slowest queries by Friday.
- Marco will write to the payment provider about the failed refunds from last weekend.
- Helen will update the help centre with the new delivery times for Scotland and Wales.
- Everyone will read the draft budget before the next meeting on the ninth of May."""

# Editing and extraction: a good answer quotes its prompt.
QUOTING = [
    f"Correct the spelling in this letter, and give me the whole letter back.\n\n{LETTER}",
    f"Rename the function to `report` and show the full code.\n\n```python\n{CODE}\n```",
    f"Fix any grammar mistakes in the following text and keep the rest as it is.\n\n{REPORT}",
    f"Change the port to 9090 in this JSON and print the updated JSON.\n\n```json\n{CONFIG}\n```",
    f"Extract the action items from these notes, word for word.\n\n{NOTES}",
    f"Add type hints to this function.\n\n```python\n{CODE}\n```",
]

CHAT = [
    "Why is the sky blue?",
    "I have eggs, spinach and some old bread. What can I cook tonight?",
    "Write a short story about a lighthouse keeper who is afraid of the dark.",
    "How do vaccines work?",
    "My cat wakes me at five every morning. Any advice?",
    "What caused the fall of the Roman Empire?",
    "Explain compound interest to a teenager.",
    "I am nervous about a job interview tomorrow. How should I prepare?",
    "What is the difference between a process and a thread?",
    "Plan a relaxed weekend in Lisbon for two people.",
    "Write a poem about the first snow of the year.",
    "Is it better to rent or to buy a home?",
    "How do bees find their way back to the hive?",
    "Help me write a polite email asking my landlord to fix the heating.",
    "What should I know before running my first half marathon?",
    "Tell me about the music of Bach.",
    "Why do we have leap years?",
    "How can I get better at remembering names?",
    "What happens inside a black hole?",
    "My tomato plants have yellow leaves. What is wrong with them?",
    "Give me some ideas for a ten-year-old's birthday party.",
    "How does a bill become law in the United States?",
    "What is machine learning, in simple terms?",
    "I want to learn Spanish in a year. Where do I start?",
    "Describe a busy market on a summer morning.",
    "Why does bread rise?",
    "What are the arguments for and against nuclear power?",
    "How do I apologise to a friend after forgetting her birthday?",
    "Who was Marie Curie, and why is she famous?",
    "How do noise-cancelling headphones work?",
    "Recommend a few novels for someone who loves the sea.",
    "What makes a good manager?",
]
