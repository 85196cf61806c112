"""A lexer that produces xDSL's tokens with a single regular expression."""

import re

from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Span, Token
from xdsl.utils.mlir_lexer import KIND_BY_PUNCTUATION_SPELLING, MLIRLexer, MLIRToken
from xdsl.utils.mlir_lexer import MLIRTokenKind as TokenKind

from opt_tool.dialects.core.constants.strings import STRING_PATTERN, unquote_string

WHITESPACE_PATTERN = r"(?:[ \t\r\n\v\f]++|//.*+)*+"
SUFFIX_ID_PATTERN = r"(?:[0-9]++|[a-zA-Z$._-][a-zA-Z0-9$._-]*+)"
_BARE_ID_PATTERN = r"[a-zA-Z_][a-zA-Z0-9_$.]*+"
_PATTERN_BY_TOKEN_KIND = {
    None: r"\{-\#|\#-\}|->|\.\.\.|[-:,=<>{}()\[\]+?/*|]",
    TokenKind.BARE_IDENT: _BARE_ID_PATTERN,
    TokenKind.PERCENT_IDENT: f"%{SUFFIX_ID_PATTERN}",
    TokenKind.STRING_LIT: STRING_PATTERN,
    TokenKind.FLOAT_LIT: r"[0-9]++\.[0-9]*+(?:[eE][+-]?[0-9]++)?",
    TokenKind.INTEGER_LIT: r"0x[0-9a-fA-F]++|[0-9]++",
    TokenKind.HASH_IDENT: f"#{SUFFIX_ID_PATTERN}",
    TokenKind.EXCLAMATION_IDENT: f"!{SUFFIX_ID_PATTERN}",
    TokenKind.CARET_IDENT: rf"\^{SUFFIX_ID_PATTERN}",
    TokenKind.AT_IDENT: f"@(?:{_BARE_ID_PATTERN}|{STRING_PATTERN})",
    TokenKind.EOF: r"\Z",
}
_TOKEN_KIND_BY_GROUP = (None, *_PATTERN_BY_TOKEN_KIND)
_TOKEN_PATTERN = re.compile(
    WHITESPACE_PATTERN
    + "(?:"
    + "".join(f"({pattern})|" for pattern in _PATTERN_BY_TOKEN_KIND.values())
    + ")"
)
_UNVALIDATED_STRING_PATTERN = re.compile(r'"(?:[^"\\\n]++|\\.)*+"')


class Lexer(MLIRLexer):
    def lex(self) -> MLIRToken:
        match = _TOKEN_PATTERN.match(self.input.content, self.pos)
        assert match is not None
        group_index = match.lastindex
        if group_index is None:
            raise self._make_error(match.end())
        start_offset, self.pos = match.span(group_index)
        token_kind = (
            _TOKEN_KIND_BY_GROUP[group_index] or KIND_BY_PUNCTUATION_SPELLING[match[group_index]]
        )
        if token_kind is TokenKind.STRING_LIT and isinstance(
            unquote_string(match[group_index]), bytes
        ):
            token_kind = TokenKind.BYTES_LIT
        span = object.__new__(Span)  # the constructor of a frozen dataclass is slow
        span.__dict__.update(start=start_offset, end=self.pos, input=self.input)
        return Token(token_kind, span)

    def _make_error(self, offset: int) -> ParseError:
        character = self.input.content[offset]
        if character != '"':
            message = f"unexpected character {character!r}"
        elif _UNVALIDATED_STRING_PATTERN.match(self.input.content, offset):
            message = "invalid escape or control character in a string"
        else:
            message = "unterminated string"
        return ParseError(Span(offset, offset + 1, self.input), message)
