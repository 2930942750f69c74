//! How each family of models writes a call of a tool, as its chat template shows.

mod read;

pub(crate) use read::is_plain_text;

use crate::conversation::{Function, Tool};

/// A call is `open`, `name[0]`, the name, `name[1]`, the arguments, `end` and `close`.
pub(crate) struct Syntax {
    /// Found in the templates of this syntax, and in none of a later one.
    sign: &'static str,
    /// The usual opening, and then others.
    pub opens: &'static [&'static str],
    pub name: [&'static str; 2],
    /// Without these, the arguments are a JSON object.
    pub pairs: Option<Pairs>,
    pub end: &'static str,
    /// Empty where a call is the whole answer, and ends with it.
    pub close: &'static str,
    pub between_calls: &'static str,
    /// Reads what lies between `open` and `close`.
    pub read: fn(&str, &[Tool]) -> Option<Function>,
}

/// An argument is `key[0]`, the key, `key[1]`, the value and `end`. Text is written as it is, between `quote`s.
#[derive(Clone, Copy)]
pub(crate) struct Pairs {
    pub key: [&'static str; 2],
    pub quote: &'static str,
    pub end: &'static str,
    pub between: &'static str,
    pub is_sorted: bool,
}

/// Qwen 2.5 and 3, and Hermes.
const TAGGED_JSON: Syntax = Syntax {
    sign: "<tool_call>",
    opens: &["<tool_call>"],
    name: ["\n{\"name\": \"", "\", \"arguments\": "],
    pairs: None,
    end: "}\n",
    close: "</tool_call>",
    between_calls: "\n",
    read: read::json,
};

const UNQUOTED: Pairs = Pairs { key: ["", ""], quote: "", end: "", between: "", is_sorted: false };

const SYNTAXES: &[Syntax] = &[
    // Qwen3-Coder and Qwen 3.5
    Syntax {
        sign: "<tool_call>\\n<function=",
        name: ["\n<function=", ">\n"],
        pairs: Some(Pairs { key: ["<parameter=", ">\n"], end: "\n</parameter>\n", ..UNQUOTED }),
        end: "</function>\n",
        read: read::qwen,
        ..TAGGED_JSON
    },
    // GLM
    Syntax {
        sign: "<arg_key>",
        name: ["", ""],
        pairs: Some(Pairs { key: ["<arg_key>", "</arg_key><arg_value>"], end: "</arg_value>", ..UNQUOTED }),
        end: "",
        between_calls: "",
        read: read::glm,
        ..TAGGED_JSON
    },
    TAGGED_JSON,
    // Gemma 4
    Syntax {
        sign: "<|tool_call>call:",
        opens: &["<|tool_call>"],
        name: ["call:", "{"],
        pairs: Some(Pairs { key: ["", ":"], quote: read::GEMMA_QUOTE, end: "", between: ",", is_sorted: true }),
        end: "}",
        close: "<tool_call|>",
        between_calls: "",
        read: read::gemma,
    },
    // gpt-oss
    Syntax {
        sign: "<|channel|>commentary",
        opens: &["<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.", "to=functions."],
        name: ["", " <|constrain|>json<|message|>"],
        end: "",
        close: "",
        read: read::harmony,
        ..TAGGED_JSON
    },
    // Llama 3.1 to 3.3
    Syntax {
        sign: "<|start_header_id|>ipython",
        opens: &["{"],
        name: ["\"name\": \"", "\", \"parameters\": "],
        end: "}",
        close: "",
        read: read::llama,
        ..TAGGED_JSON
    },
];

impl Syntax {
    pub fn of(template: &str) -> Option<&'static Self> {
        SYNTAXES.iter().find(|syntax| template.contains(syntax.sign))
    }

    /// Whether text may come before a call, and more calls after it.
    pub fn mingles(&self) -> bool {
        !self.close.is_empty()
    }
}
