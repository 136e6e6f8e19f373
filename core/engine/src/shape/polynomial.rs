//! The normal form of an open size, in which equal sizes look alike.
//!
//! ```text
//! polynomial = constant + term + term + ..       4·batch·steps + steps/2 - 1
//! term       = coefficient · atom · atom · ..    4·batch·steps
//! atom       = variable | a/b | min | max        steps/2
//! ```
//!
//! Terms and atoms are in no particular order, since variables have none. There are only ever a
//! few.

use alloc::{rc::Rc, vec, vec::Vec};

use super::size::{Arithmetic, Size};

/// What a variable stands for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Unknown {
    /// An open axis of an input.
    InputAxis { is_batch: bool },
    /// A bare [`OPEN`](super::OPEN) in a shape, whose meaning the program around it decides.
    Unnamed { is_first_axis: bool },
    /// An axis of a call's result that depends on values, as the length of the longest text does.
    Result,
    /// An expression that grew too long to keep.
    TooComplex,
}

pub(super) enum Atom {
    /// Two are the same variable only if they are the same allocation.
    Variable(Unknown),
    /// Arithmetic other than a sum or a product, which does not simplify.
    Apply(Arithmetic, Size, Size),
}

#[derive(Clone)]
pub(super) struct Term {
    pub coefficient: i64,
    pub atoms: Vec<Rc<Atom>>,
}

/// Arithmetic saturates, so that a size which overflows stays too large to be a shape.
#[derive(Clone, Default)]
pub(super) struct Polynomial {
    pub constant: i64,
    /// Each has an atom and a coefficient other than zero, and no two have the same atoms.
    pub terms: Vec<Term>,
}

fn same_atom(a: &Rc<Atom>, b: &Rc<Atom>) -> bool {
    match (&**a, &**b) {
        _ if Rc::ptr_eq(a, b) => true,
        (Atom::Apply(f, a_left, a_right), Atom::Apply(g, b_left, b_right)) => {
            f == g && a_left == b_left && a_right == b_right
        }
        (Atom::Variable(_), _) | (_, Atom::Variable(_)) => false,
    }
}

impl Term {
    /// Its atoms less those of `other`, if it has them all.
    fn atoms_without(&self, other: &Self) -> Option<Vec<Rc<Atom>>> {
        let mut left = self.atoms.clone();
        for atom in &other.atoms {
            left.remove(left.iter().position(|own| same_atom(own, atom))?);
        }
        Some(left)
    }

    fn has_atoms_of(&self, other: &Self) -> bool {
        self.atoms.len() == other.atoms.len() && self.atoms_without(other).is_some()
    }
}

impl Polynomial {
    pub fn constant(constant: i64) -> Self {
        Self {
            constant,
            terms: Vec::new(),
        }
    }

    pub fn of_term(coefficient: i64, atoms: Vec<Rc<Atom>>) -> Self {
        let mut polynomial = Self::default();
        polynomial.add_term(coefficient, atoms);
        polynomial
    }

    pub fn of_atom(atom: Atom) -> Self {
        Self::of_term(1, vec![Rc::new(atom)])
    }

    pub fn atoms(&self) -> impl Iterator<Item = &Atom> {
        self.terms
            .iter()
            .flat_map(|term| &term.atoms)
            .map(|atom| &**atom)
    }

    /// The atom that it is, apart from its constant.
    pub fn only_atom(&self) -> Option<&Atom> {
        match &self.terms[..] {
            [
                Term {
                    coefficient: 1,
                    atoms,
                },
            ] if atoms.len() == 1 => Some(&atoms[0]),
            _ => None,
        }
    }

    fn add_term(&mut self, coefficient: i64, atoms: Vec<Rc<Atom>>) {
        let new = Term { coefficient, atoms };
        if new.atoms.is_empty() {
            self.constant = self.constant.saturating_add(coefficient);
        } else if let Some(like) = self.terms.iter_mut().find(|term| term.has_atoms_of(&new)) {
            like.coefficient = like.coefficient.saturating_add(coefficient);
        } else {
            self.terms.push(new);
        }
        self.terms.retain(|term| term.coefficient != 0);
    }

    /// Its terms, and its constant as one with no atoms.
    pub fn all_terms(&self) -> Vec<Term> {
        let mut terms = self.terms.clone();
        terms.push(Term {
            coefficient: self.constant,
            atoms: Vec::new(),
        });
        terms
    }

    /// Adds `factor` times `other`.
    pub fn add(&mut self, factor: i64, other: &Self) {
        for term in other.all_terms() {
            self.add_term(factor.saturating_mul(term.coefficient), term.atoms);
        }
    }

    pub fn times(&self, other: &Self) -> Self {
        let mut product = Self::default();
        let others = other.all_terms();
        for a in self.all_terms() {
            for b in &others {
                let coefficient = a.coefficient.saturating_mul(b.coefficient);
                product.add_term(coefficient, [&a.atoms[..], &b.atoms].concat());
            }
        }
        product
    }

    /// The largest number that divides `start` and every term's coefficient.
    pub fn common_factor(&self, start: i64) -> i64 {
        let mut common = start.unsigned_abs();
        for term in &self.terms {
            let mut other = term.coefficient.unsigned_abs();
            while other != 0 {
                (common, other) = (other, common % other);
            }
        }
        i64::try_from(common).unwrap_or(1)
    }

    /// `quotient` and `remainder` such that this is `divisor * quotient + remainder`, where the
    /// remainder has the terms that the positive `divisor` does not divide.
    pub fn split(&self, divisor: i64) -> (Self, Self) {
        let mut quotient = Self::constant(self.constant.div_euclid(divisor));
        let mut remainder = Self::constant(self.constant.rem_euclid(divisor));
        for term in self.terms.iter().cloned() {
            if term.coefficient % divisor == 0 {
                quotient.add_term(term.coefficient / divisor, term.atoms);
            } else {
                remainder.terms.push(term);
            }
        }
        (quotient, remainder)
    }

    /// Long division, if that leaves no remainder.
    pub fn exact_quotient(&self, divisor: &Self) -> Option<Self> {
        /// With no order among the terms, a division that is not exact could go round in circles.
        const MOST_ROUNDS: usize = 32;
        let leading = divisor.terms.iter().max_by_key(|term| term.atoms.len())?;
        let mut quotient = Self::default();
        let mut remainder = self.clone();
        for _ in 0..MOST_ROUNDS {
            if remainder.terms.is_empty() {
                return (remainder.constant == 0).then_some(quotient);
            }
            let divided = remainder.terms.iter().filter_map(|term| {
                let is_multiple = term.coefficient.checked_rem(leading.coefficient)? == 0;
                let atoms = term.atoms_without(leading).filter(|_| is_multiple)?;
                Some((term.coefficient / leading.coefficient, atoms))
            });
            let (coefficient, atoms) = divided.max_by_key(|(_, atoms)| atoms.len())?;
            let next = Self::of_term(coefficient, atoms);
            remainder.add(-1, &next.times(divisor));
            quotient.add(1, &next);
        }
        None
    }
}

impl PartialEq for Polynomial {
    fn eq(&self, other: &Self) -> bool {
        let is_shared = |term: &Term| {
            let mut others = other.terms.iter();
            others.any(|other| other.coefficient == term.coefficient && other.has_atoms_of(term))
        };
        self.constant == other.constant
            && self.terms.len() == other.terms.len()
            && self.terms.iter().all(is_shared)
    }
}
