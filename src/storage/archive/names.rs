//! The names in an archive, as text.
//!
//! An archive seldom says how its names are encoded, and Windows uses a code page that depends on its language. Nothing
//! here guesses which: a name is UTF-8, or is plain letters in the format's own code page, or the user must say.

use oem_cp::{
    code_table::{DECODING_TABLE_CP_MAP, DECODING_TABLE_CP437},
    code_table_type::TableType,
};

use super::UnpackError::{self, Invalid};

const EXAMPLES: &str = "`shift_jis` (Japanese), `gbk` or `big5` (Chinese), `euc-kr` (Korean), `cp866` (Russian), \
                        `cp850` (Western Europe) or `cp852` (Central Europe)";

#[derive(Clone, Copy)]
pub enum Encoding {
    Dos(&'static TableType),
    Web(&'static encoding_rs::Encoding),
}

impl Encoding {
    pub fn named(name: Option<&str>) -> Result<Option<Self>, UnpackError> {
        let unknown =
            |name| Invalid(format!("`encoding` cannot be {:?}; give one such as {EXAMPLES}", shortened(name)));
        name.map(|name| Self::find(name).ok_or_else(|| unknown(name))).transpose()
    }

    fn find(name: &str) -> Option<Self> {
        let number = name.to_ascii_lowercase().strip_prefix("cp").and_then(|number| number.parse::<u16>().ok());
        if let Some(table) = number.and_then(|number| DECODING_TABLE_CP_MAP.get(&number)) {
            return Some(Self::Dos(table));
        }
        let label = match number {
            Some(932) => "shift_jis",
            Some(936) => "gbk",
            Some(949) => "euc-kr",
            Some(950) => "big5",
            _ => name,
        };
        encoding_rs::Encoding::for_label(label.as_bytes()).filter(|known| known.is_ascii_compatible()).map(Self::Web)
    }

    fn decode(self, bytes: &[u8]) -> Result<String, UnpackError> {
        let text = match self {
            Self::Dos(table) => table.decode_string_checked(bytes),
            Self::Web(encoding) => encoding.decode_without_bom_handling_and_without_replacement(bytes).map(Into::into),
        };
        let wrong = || format!("the name `{}` is not in the `encoding` that was given; try another", escaped(bytes));
        text.ok_or_else(|| Invalid(wrong()))
    }
}

/// The standard's code page is 437, but macOS and Linux write UTF-8 without saying so. PowerShell writes backslashes.
pub fn of_zip(bytes: &[u8], encoding: Option<Encoding>) -> Result<String, UnpackError> {
    let name = read(bytes, encoding, |byte| oem_cp::decode_char_complete_table(byte, &DECODING_TABLE_CP437))?;
    Ok(name.replace('\\', "/"))
}

/// Before UTF-8, Unix had Latin-1.
pub fn of_tar(bytes: &[u8], encoding: Option<Encoding>) -> Result<String, UnpackError> {
    read(bytes, encoding, char::from)
}

fn read(bytes: &[u8], encoding: Option<Encoding>, usual: fn(u8) -> char) -> Result<String, UnpackError> {
    if let Some(encoding) = encoding {
        return encoding.decode(bytes);
    }
    if let Ok(name) = str::from_utf8(bytes) {
        return Ok(name.to_owned());
    }
    let name: String = bytes.iter().copied().map(usual).collect();
    if is_plain(&name) {
        return Ok(name);
    }
    Err(Invalid(format!(
        "the archive does not say how its names are encoded, and `{}` would read as {:?}; give the `encoding` \
         parameter (`taod upload --encoding`) for the computer that made it, such as {EXAMPLES}",
        escaped(bytes),
        shortened(&name)
    )))
}

/// Whether all that is not ASCII is accented letters within words.
fn is_plain(name: &str) -> bool {
    let is_letter = |c: char| c.is_ascii_alphabetic() || (('À'..='ÿ').contains(&c) && c.is_alphabetic());
    let is_word = |word: &str| word.chars().count() < 2 || word.contains(|c: char| c.is_ascii());
    // In Shift-JIS, GBK and Big5, the byte of a backslash may be the second half of a character.
    let may_be_split = name
        .split_inclusive('\\')
        .any(|part| part.strip_suffix('\\').is_some_and(|part| part.ends_with(|c: char| !c.is_ascii())));
    name.chars().all(|c| c.is_ascii() || is_letter(c)) && name.split(|c| !is_letter(c)).all(is_word) && !may_be_split
}

/// For a message. A name in a tar can be megabytes long.
pub fn shortened(name: &str) -> &str {
    &name[..name.floor_char_boundary(200)]
}

fn escaped(bytes: &[u8]) -> String {
    bytes[..bytes.len().min(100)].escape_ascii().to_string()
}
