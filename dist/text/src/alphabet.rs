//! The two ways in which vocabularies spell text.

/// How SentencePiece spells a space.
pub const SPACE: char = '▁';

#[derive(Clone, Copy, PartialEq)]
pub enum Alphabet {
    /// GPT-2's: each byte is one printable character.
    Bytes,
    /// SentencePiece's: characters are themselves, but for the space.
    Characters,
}

/// Printable Latin-1 bytes stand for themselves, and the others take code points from U+0100 on.
const CHARACTER_OF_BYTE: [char; 256] = {
    let (mut table, mut byte, mut spare) = (['\0'; 256], 0, 256);
    while byte < 256 {
        let printable = matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
        table[byte as usize] = char::from_u32(if printable { byte } else { spare }).unwrap();
        spare += !printable as u32;
        byte += 1;
    }
    table
};

impl Alphabet {
    /// Appends the spelling of `text`.
    pub fn spell(self, text: &str, out: &mut String) {
        match self {
            Self::Bytes => out.extend(text.bytes().map(|byte| CHARACTER_OF_BYTE[usize::from(byte)])),
            Self::Characters => out.extend(text.chars().map(|c| if c == ' ' { SPACE } else { c })),
        }
    }

    /// Appends the bytes that `spelling` stands for.
    pub fn read(self, spelling: &[u8], out: &mut Vec<u8>) {
        for chunk in spelling.utf8_chunks() {
            for c in chunk.valid().chars() {
                let byte = match self {
                    Self::Bytes => (0..=u8::MAX).find(|&byte| CHARACTER_OF_BYTE[usize::from(byte)] == c),
                    Self::Characters => (c == SPACE).then_some(b' '),
                };
                match byte {
                    Some(byte) => out.push(byte),
                    None => out.extend(c.encode_utf8(&mut [0; 4]).bytes()),
                }
            }
            out.extend(chunk.invalid());
        }
    }
}
