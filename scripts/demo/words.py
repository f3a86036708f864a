"""The stock of words and wordings. In a template, `(a|b)` is a choice and `{name}` a value."""

LEDGER = {
    "travel": "train ticket|train fare|train|rail fare|flight|airfare|plane ticket|taxi|taxi ride|"
    "cab fare|hotel|hotel stay|car hire|rental car|mileage|parking|bus fare|ferry|fuel|petrol|"
    "airport transfer|toll",
    "meals": "lunch|team lunch|client dinner|dinner|breakfast|coffee|pizza|sandwiches|catering|"
    "restaurant|snacks|business lunch|drinks|cafe|sushi|bakery|food",
    "rent": "rent|office rent|warehouse rent|shop rent|office lease|lease payment|monthly rent|"
    "desk rental|coworking space|storage unit|landlord|studio rent",
    "software": "software|software licence|software license|cloud hosting|subscription|"
    "app subscription|domain renewal|antivirus|backup service|web hosting|database plan|"
    "email service|accounting software",
    "utilities": "electricity|electricity bill|water bill|water|gas bill|heating|internet|"
    "broadband|phone bill|mobile plan|power bill|waste collection",
    "payroll": "salary|salaries|wages|payroll|staff bonus|overtime|pension contribution|"
    "holiday pay|monthly pay|intern stipend",
    "supplies": "printer paper|paper|pens|toner|ink|printer ink|envelopes|stationery|notebooks|"
    "office supplies|staples|folders|cleaning supplies|packing tape|stamps",
    "sales": "customer payment|sale|sales|online order|shop takings|payment received|"
    "client invoice paid|consulting income|revenue|card takings",
    "other": "donation|bank fee|fine|gift|transfer|adjustment|sundry|interest|insurance|"
    "miscellaneous|legal fee|flowers|tax",
}
MEMO = (
    "({what}|{what}|{what} {month}|{what} for {month}|{what}, {city}|{what} (in|to|at) {city}|"
    "{company}(,|:| -|) {what}|{what} (from|at|with|by) {company}|{what} (for|with) {name}|"
    "(paid|paid for|refund of|monthly|annual|new|extra) {what}|{month} {what}|{what} {code}|"
    "{what}(,|) {word} {word}|{word} {what}|{name}: {what} (in|for) {month})"
)
LEDGER_LINE = (
    "({memo}|{memo}|{memo}(,|) {amount}|{date}(,|) {memo}(,|) {amount}( {currency}|)|"
    "{date};{memo};{amount}|{memo} (for|at|-) (\\$|€|£|){amount})"
)
LEDGER_ROW = (
    "((id|ref|no): {code}\n||)((date|booked): {date}\n|)"
    "(memo|description|text|details|item): {memo}"
    "(\n(vendor|payee): {company}||)(\n(amount|total|sum): (-|){amount}|)"
)
LABEL = (
    "((label|classify|categorise|categorize) (this|the|) (ledger line|line|expense|entry|"
    "transaction|ledger entry)|(label|classify)( this|)|(which|what) (category|label|account) "
    "(is|fits|suits) this( line| entry| expense|)|how (should|would) I book this|"
    "(can|could) you (label|classify|categorise) (this|the) {word}( for me|)|"
    "what (kind|type|sort) of (expense|cost|entry) is this|{word} (a|the) (label|category) (for|of))"
)
RUBRIC = (
    "(Classify the user's text.|Classify the user's text.|(Label|Classify|Sort|Book) "
    "(each|this|the) (ledger line|expense|entry|transaction|line)( by its kind| by category| "
    "for the month-end review|).( Choose the best label.| {sentence}|)|{sentence})"
)

COMPARE = (
    "((which|what) (entry|item|line|amount) (differs|is different|does not match|changed)|"
    "(find|spot|show) the (difference|entry that differs|mismatch|odd one out)|"
    "(compare|reconcile|check) (these|the|these two|the two) lists|what differs|compare)"
    "( between (these|the) (two |)lists| here||)(\\?|.|:)"
)
SIDES = (
    "Ledger Bank|Books Statement|A B|List_A List_B|Ours Theirs|First Second|Old New|List_1 List_2"
)

EXTRACT = (
    "((extract|get|pull out|give me|list|return) (the|) (fields|details|invoice fields|data)"
    "( as JSON| in JSON| as json|)|(turn|convert) this (into|to) JSON|as JSON|extract( this|)|"
    "parse (this|the) invoice)"
)
INVOICE = (
    "((Invoice|invoice|Bill|Invoice no.) {invoice} from {vendor}(,|) (dated|on|of|issued) {date}"
    "(,|) (total|for|amount|total due|comes to) {total}( {currency}|)(.|)|"
    "{vendor} (sent|issued|raised) (invoice|bill) {invoice} on {date} for {total}( {currency}|).|"
    "On {date}(,|) {vendor} (billed|charged|invoiced) us {total}( {currency}|) (on|with|under) "
    "invoice {invoice}.|"
    "(Please pay|We owe|We paid) {total}( {currency}|) to {vendor} for invoice {invoice}(,|) "
    "(dated|of) {date}.|"
    "(Vendor|Supplier|From): {vendor}\n(Invoice|Number): {invoice}\nDate: {date}\n"
    "(Total|Amount): {total})"
)

# For each kind of function: its names, its parameter's, what it does, how it is asked for, the key
# of its result, and the answer.
FUNCTIONS = {
    "account": (
        "(get_balance|account_balance|lookup_balance|balance|getBalance|{word}_balance)",
        "(account|account_id|number|account_number|id)",
        "(Get|Look up|Returns|Return) the (current |)balance of an account",
        (
            "((what is|what's|tell me|check|get|look up|show) the balance (of|on|for|in) account {x}|"
            "how much is (in|on) account {x}|account {x} balance)"
        ),
        "balance",
        "The balance of account {x} is {y}.",
    ),
    "currency": (
        "(get_rate|exchange_rate|get_exchange_rate|fx_rate|{word}_rate)",
        "(currency|code|symbol)",
        "(Get|Look up|Returns) (the|today's) exchange rate (of|for) a currency",
        (
            "((what is|what's|get|look up|tell me) (the|today's) (exchange |)rate (for|of) {x}|"
            "(what is|what's) the {x} (exchange |)rate)"
        ),
        "rate",
        "The rate for {x} is {y}.",
    ),
    "invoice": (
        "(invoice_status|get_invoice|get_status|check_invoice|{word}_invoice)",
        "(invoice|invoice_id|number|id)",
        "(Get|Look up|Returns|Check) the status of an invoice",
        (
            "((what is|what's|check|get|look up) the status of invoice {x}|is invoice {x} paid|"
            "has invoice {x} been paid)"
        ),
        "status",
        "Invoice {x} is {y}.",
    ),
    "city": (
        "(get_weather|weather|get_current_weather|getWeather|{word}_weather)",
        "(city|location|place)",
        "(Get|Look up|Returns) the (current |)weather (in|for) a (city|location|place)",
        (
            "((what is|what's|how is|get|check|tell me) the weather( like|) (in|for) {x}( today| now|)|"
            "weather in {x})"
        ),
        "weather",
        "The weather in {x} is {y}.",
    ),
}

COPY = "(repeat|copy|echo|write out|say)( this| this text| the following| after me|)( exactly| back|)(: |:\n)"

WHO = (
    "((who|what) (are|r) you( exactly| really| anyway| then|)|what (model|kind of model|AI|LLM) "
    "(are you|is this)|(tell me|say something) about yourself|introduce yourself|"
    "what (can|do) you do( for me|)|what is your name|what's your name|who (made|built|trained) you|"
    "are you (K3|Kimi|Kimi K3|the real model|a demo|ChatGPT|an AI|a person)|is this (K3|Kimi K3|"
    "the demo)|who am I (talking|speaking) (to|with)|describe yourself|say what you are|"
    "what are you (for|good at|able to do)|how can you help( me|)|what is this|"
    "hi|hello|hey|hello there|hi there|good (morning|evening|afternoon)|help)"
)
ELSE = (
    "(what (is|was|are) (the|a) {word} (of|in|for) ({word}|{city}|{name})|"
    "the {word} of ({city}|{word}) is|what is the capital of ({city}|France|{name})|"
    "(write|compose|make|draft) (me |)a (poem|story|song|letter|function|program|{word}) "
    "(about|for|on|in) {word}( {word}|)|how (do|can|should) I {word} (a|the|my) {word}|"
    "who (is|was|wrote|won|invented) ({name}|the {word}|{name} {name})|why (is|are|do) {sentence}|"
    "(explain|describe|define|summarise|summarize|tell me about) ({word} {word}|{word}|{sentence})|"
    "translate {sentence} (to|into) (French|German|{name})|tell me a (joke|story|{word})|"
    "what is {number} (\\+|-|\\*|times|plus) {number}|(can|could|do|would) you {word} {sentence}|"
    "(where|when) (is|was|did) {sentence}|what (is|are) {word}( {word}|)|{sentence}|{sentence}|"
    "{sentence}. {sentence}|{noise}|what (time|day) is it|how (many|much|far|old) {sentence})"
)
# A request in no particular words.
VAGUE = (
    "({sentence}|(what|which|where|how) (is|are|does|do|one|{word}) {word}( {word}| {sentence}|)|"
    "(can|could|do|would) you {sentence}|(I need|I want|tell me|here is|here are) {sentence})"
    "(\\?|\\?|.|:|)"
)
SYSTEM = (
    "(You are (a|an) (helpful|careful|friendly|{word}) (assistant|accountant|bookkeeper|{word}).|"
    "Be (brief|concise|exact).|Answer (briefly|in English).|{sentence}.)( {sentence}.|)"
)

COMMON = [
    "the",
    "a",
    "an",
    "of",
    "to",
    "in",
    "and",
    "is",
    "it",
    "for",
    "on",
    "with",
    "as",
    "at",
    "by",
    "from",
    "that",
    "this",
    "not",
    "be",
    "or",
    "are",
    "was",
    "we",
    "you",
    "they",
    "my",
    "our",
    "your",
    "all",
    "one",
    "two",
    "three",
    "new",
    "old",
    "good",
    "best",
    "first",
    "last",
    "big",
    "small",
    "time",
    "day",
    "year",
    "week",
    "people",
    "world",
    "life",
    "work",
    "home",
    "house",
    "school",
    "water",
    "sun",
    "moon",
    "sky",
    "sea",
    "river",
    "mountain",
    "tree",
    "dog",
    "cat",
    "bird",
    "horse",
    "book",
    "music",
    "film",
    "game",
    "code",
    "python",
    "data",
    "history",
    "science",
    "physics",
    "maths",
    "number",
    "capital",
    "country",
    "city",
    "language",
    "meaning",
    "love",
    "war",
    "peace",
    "food",
    "bread",
    "cake",
    "recipe",
    "car",
    "road",
    "money",
    "market",
    "price",
    "plan",
    "idea",
    "question",
    "answer",
    "problem",
    "story",
    "poem",
    "joke",
    "light",
    "energy",
    "gravity",
    "computer",
    "phone",
    "network",
    "health",
    "doctor",
    "make",
    "go",
    "get",
    "know",
    "think",
    "see",
    "want",
    "use",
    "find",
    "give",
    "tell",
    "try",
    "ask",
    "need",
    "feel",
    "leave",
    "keep",
    "run",
    "cook",
    "build",
    "fix",
    "learn",
    "read",
    "play",
    "sort",
    "open",
    "close",
    "blue",
    "red",
    "green",
    "quick",
    "brown",
    "fox",
    "over",
    "lazy",
    "jumps",
    "about",
    "after",
    "before",
    "very",
    "more",
    "most",
    "some",
    "any",
    "many",
    "when",
    "where",
    "why",
    "how",
    "main",
    "financial",
    "statements",
    "report",
]
CITIES = [
    "Paris",
    "London",
    "Berlin",
    "Leeds",
    "Madrid",
    "Rome",
    "Oslo",
    "Tokyo",
    "Lagos",
    "Lima",
    "Cairo",
    "Delhi",
    "Sydney",
    "Toronto",
    "Boston",
    "Chicago",
    "Vienna",
    "Zürich",
    "Lisbon",
    "Dublin",
    "Seoul",
    "Beijing",
    "Nairobi",
    "New_York",
    "San_Francisco",
]
MONTHS = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
]
ENTRIES = [
    "rent",
    "fuel",
    "wages",
    "power",
    "water",
    "phone",
    "hotel",
    "lunch",
    "paper",
    "toner",
    "taxi",
    "tax",
    "sales",
    "fees",
    "stock",
    "travel",
    "meals",
    "software",
    "insurance",
    "coffee",
]
FIRMS = "Ltd|Inc|GmbH|LLC|& Co|Group|Supplies|Services|Trading|Corp"
CURRENCIES = ["EUR", "USD", "GBP", "CHF", "JPY", "CAD", "AUD", "SEK", "INR", "CNY"]
