"""A synthetic English-German language pair.

German articles and adjectives agree with their noun in gender, number and case, verbs agree with their
subject, and a subordinate clause moves its verb to the end. Words are drawn at random, so the sentences are
grammatical nonsense that a model can get right only by reading the source.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple


class Word(NamedTuple):
    english: str
    german: str


class Noun(NamedTuple):
    english_singular: str
    english_plural: str
    gender: str
    german_singular: str
    german_plural: str


class Verb(NamedTuple):
    """The forms for a singular and a plural subject."""

    english_singular: str
    english_plural: str
    german_singular: str
    german_plural: str


class Preposition(NamedTuple):
    english: str
    german: str
    case: str


def _parse_entries[T](entry_class: Callable[..., T], text: str) -> list[T]:
    """Parse comma-separated entries, each with the space-separated fields of `entry_class`."""
    return [entry_class(*entry.split()) for entry in text.split(",")]


NOUNS = _parse_entries(Noun, """
    dog dogs m Hund Hunde, man men m Mann Männer, teacher teachers m Lehrer Lehrer, bird birds m Vogel Vögel,
    king kings m König Könige, fish fishes m Fisch Fische, tree trees m Baum Bäume, friend friends m Freund Freunde,
    wolf wolves m Wolf Wölfe, doctor doctors m Arzt Ärzte, table tables m Tisch Tische, train trains m Zug Züge,
    cook cooks m Koch Köche, stone stones m Stein Steine, fox foxes m Fuchs Füchse, guest guests m Gast Gäste,
    cat cats f Katze Katzen, woman women f Frau Frauen, mouse mice f Maus Mäuse, cow cows f Kuh Kühe,
    flower flowers f Blume Blumen, city cities f Stadt Städte, duck ducks f Ente Enten, door doors f Tür Türen,
    aunt aunts f Tante Tanten, goat goats f Ziege Ziegen, lamp lamps f Lampe Lampen, owl owls f Eule Eulen,
    bridge bridges f Brücke Brücken, cloud clouds f Wolke Wolken, bee bees f Biene Bienen, clock clocks f Uhr Uhren,
    child children n Kind Kinder, horse horses n Pferd Pferde, house houses n Haus Häuser, book books n Buch Bücher,
    girl girls n Mädchen Mädchen, pig pigs n Schwein Schweine, ship ships n Schiff Schiffe, egg eggs n Ei Eier,
    picture pictures n Bild Bilder, village villages n Dorf Dörfer, chicken chickens n Huhn Hühner,
    bed beds n Bett Betten, song songs n Lied Lieder, lamb lambs n Lamm Lämmer, tent tents n Zelt Zelte
""")  # fmt: skip
ADJECTIVES = _parse_entries(Word, """
    small klein, big groß, old alt, young jung, red rot, green grün, blue blau, fast schnell, slow langsam,
    clever klug, poor arm, rich reich, loud laut, sad traurig, happy glücklich, cold kalt, warm warm, new neu,
    wild wild, heavy schwer, black schwarz, white weiß, brave mutig, strong stark
""")  # fmt: skip
TRANSITIVE_VERBS = _parse_entries(Verb, """
    sees see sieht sehen, finds find findet finden, loves love liebt lieben, hears hear hört hören,
    seeks seek sucht suchen, paints paint malt malen, buys buy kauft kaufen, carries carry trägt tragen,
    knows know kennt kennen, washes wash wäscht waschen, catches catch fängt fangen, needs need braucht brauchen,
    forgets forget vergisst vergessen, visits visit besucht besuchen, draws draw zeichnet zeichnen
""")  # fmt: skip
INTRANSITIVE_VERBS = _parse_entries(Verb, """
    sleeps sleep schläft schlafen, sings sing singt singen, runs run läuft laufen, waits wait wartet warten,
    laughs laugh lacht lachen, dances dance tanzt tanzen, falls fall fällt fallen, works work arbeitet arbeiten
""")  # fmt: skip
PREPOSITIONS = _parse_entries(Preposition, """
    with mit dative, beside neben dative, behind hinter dative, under unter dative,
    for für accusative, without ohne accusative, against gegen accusative
""")  # fmt: skip
CONJUNCTIONS = _parse_entries(Word, "because weil, although obwohl, while während, if wenn, before bevor, until bis")

# By case, then by gender or plural: the definite article, the ending of ein- and mein-, and the
# adjective's ending after each of the two.
DECLENSION = {
    "nominative": {"m": "der - e er", "f": "die e e e", "n": "das - e es", "plural": "die e en en"},
    "accusative": {"m": "den en en en", "f": "die e e e", "n": "das - e es", "plural": "die e en en"},
    "dative": {"m": "dem em en en", "f": "der er en en", "n": "dem em en en", "plural": "den en en en"},
}
DETERMINERS = {"the": "", "my": "mein", "your": "dein", "no": "kein"}  # The German stems.
MIN_WORDS = 3


@dataclass
class NounPhrase:
    determiner: str
    noun: Noun
    is_plural: bool
    adjectives: list[Word] = field(default_factory=list)

    def get_english_words(self) -> list[str]:
        noun = self.noun.english_plural if self.is_plural else self.noun.english_singular
        return [self.determiner, *(adjective.english for adjective in self.adjectives), noun]

    def get_german_words(self, case: str) -> list[str]:
        if self.is_plural:
            declension = DECLENSION[case]["plural"]
            noun = self.noun.german_plural
            if case == "dative" and not noun.endswith("n"):
                noun += "n"
        else:
            declension = DECLENSION[case][self.noun.gender]
            noun = self.noun.german_singular
        article, determiner_ending, weak_ending, mixed_ending = declension.split()
        if self.determiner == "the":
            determiner = article
            adjective_ending = weak_ending
        else:
            determiner = DETERMINERS[self.determiner] + determiner_ending.strip("-")
            adjective_ending = mixed_ending
        return [determiner, *(adjective.german + adjective_ending for adjective in self.adjectives), noun]


@dataclass
class PrepositionalPhrase:
    preposition: Preposition
    noun_phrase: NounPhrase


@dataclass
class Clause:
    conjunction: Word | None  # None in the main clause.
    subject: NounPhrase
    verb: Verb
    object: NounPhrase | None = None
    adverbial: PrepositionalPhrase | None = None

    def get_noun_phrases(self) -> list[NounPhrase]:
        phrases = [self.subject]
        if self.object:
            phrases.append(self.object)
        if self.adverbial:
            phrases.append(self.adverbial.noun_phrase)
        return phrases

    def get_english_words(self) -> list[str]:
        verb = self.verb.english_plural if self.subject.is_plural else self.verb.english_singular
        words = [*self.subject.get_english_words(), verb]
        if self.conjunction:
            words.insert(0, self.conjunction.english)
        if self.object:
            words += self.object.get_english_words()
        if self.adverbial:
            words += [self.adverbial.preposition.english, *self.adverbial.noun_phrase.get_english_words()]
        return words

    def get_german_words(self) -> list[str]:
        subject = self.subject.get_german_words("nominative")
        verb = self.verb.german_plural if self.subject.is_plural else self.verb.german_singular
        complements = []
        if self.object:
            complements += self.object.get_german_words("accusative")
        if self.adverbial:
            preposition = self.adverbial.preposition
            complements += [preposition.german, *self.adverbial.noun_phrase.get_german_words(preposition.case)]
        if self.conjunction:
            return [self.conjunction.german, *subject, *complements, verb]
        return [*subject, verb, *complements]


def _sample_noun_phrase(rng: Random) -> NounPhrase:
    return NounPhrase(rng.choice(["the", "the", *DETERMINERS]), rng.choice(NOUNS), is_plural=rng.random() < 0.4)


def _format_sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def generate_sentence_pair(rng: Random, word_count: int) -> tuple[str, str]:
    """Return an English sentence of exactly `word_count` words, and its German translation."""
    clauses = [Clause(None, _sample_noun_phrase(rng), rng.choice(INTRANSITIVE_VERBS))]
    remaining_count = word_count - MIN_WORDS
    while remaining_count:
        clause = rng.choice(clauses)
        # An adjective adds 1 word, an object 2, a prepositional phrase 3, and a subordinate clause 4.
        added_count = rng.randint(1, min(4, remaining_count))
        if added_count == 1:
            phrase = rng.choice(clause.get_noun_phrases())
            if len(phrase.adjectives) >= 2 and remaining_count > 3:
                continue
            phrase.adjectives.append(rng.choice(ADJECTIVES))
        elif added_count == 2 and not clause.object:
            clause.verb = rng.choice(TRANSITIVE_VERBS)
            clause.object = _sample_noun_phrase(rng)
        elif added_count == 3 and not clause.adverbial:
            clause.adverbial = PrepositionalPhrase(rng.choice(PREPOSITIONS), _sample_noun_phrase(rng))
        elif added_count == 4 and (clauses[-1].object or rng.random() < 0.3):
            clauses.append(Clause(rng.choice(CONJUNCTIONS), _sample_noun_phrase(rng), rng.choice(INTRANSITIVE_VERBS)))
        else:
            continue
        remaining_count -= added_count
    english = " ".join(" ".join(clause.get_english_words()) for clause in clauses)
    german = ", ".join(" ".join(clause.get_german_words()) for clause in clauses)
    return _format_sentence(english), _format_sentence(german)
