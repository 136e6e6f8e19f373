//! The size of one axis: a number, or an expression over the open axes of a program's inputs.

use alloc::{rc::Rc, vec};
use core::{fmt, ops};

use super::{
    OPEN,
    polynomial::{Atom, Polynomial, Unknown},
};

/// The most atoms in an expression, nested ones included. It bounds the time and the depth of all
/// work on one.
pub(super) const MOST_ATOMS: usize = 64;

/// The size of an axis, which knows what it stands for even when it is open.
///
/// It takes part in arithmetic, and is accepted as a size in a shape and as a number beside a
/// tensor.
///
/// ```
/// # use nnscript_engine::{DType, Engine, OPEN, Sizes};
/// let engine = Engine::cpu();
/// let x = engine.input([OPEN, 4], DType::F32)?;
/// let steps = x.size_of(1)?;
///
/// let pairs = x.reshape_to(Sizes::new([x.size_of(0)?, &steps * 2, 2.into()])?)?;
/// assert_eq!(pairs.size_of(1)? / 2, steps);
/// assert_eq!(x.div(&steps)?.shape(), [OPEN, OPEN, 4]);
/// # Ok::<(), nnscript_engine::Error>(())
/// ```
#[derive(Clone)]
pub struct Size(Repr);

#[derive(Clone)]
enum Repr {
    Fixed(i64),
    Open(Rc<Open>),
}

struct Open {
    polynomial: Polynomial,
    atoms: usize,
    /// The size as it is shown, if it has a part that is [shown as](Arithmetic::ShownAs) another.
    as_shown: Option<Size>,
}

/// What sizes are combined by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    /// The sum.
    Add,
    /// The product.
    Mul,
    /// The quotient, rounded down. Dividing by zero gives zero.
    FloorDiv,
    /// The smaller.
    Min,
    /// The larger.
    Max,
    /// The first, which a [`Shape`](super::Shape) shows as if it were the second. A slice of an
    /// open axis is shown with the length that it has when it lies inside the axis.
    ShownAs,
}

/// The outermost step of a [`Size`].
pub enum Expression {
    /// A number.
    Fixed(i64),
    /// An open axis of an input, or another size that is computed from nothing.
    Variable,
    /// Two simpler sizes combined.
    Apply(Arithmetic, Size, Size),
}

impl Expression {
    /// The outermost step of `size`.
    pub fn of(size: &Size) -> Self {
        let mut rest = size.polynomial();
        let Some(mut term) = rest.terms.pop() else {
            return Self::Fixed(rest.constant);
        };
        let part = |coefficient, atoms| Size::new(Polynomial::of_term(coefficient, atoms));
        if rest.constant != 0 || !rest.terms.is_empty() {
            return Self::Apply(
                Arithmetic::Add,
                Size::new(rest),
                part(term.coefficient, term.atoms),
            );
        }
        let atom = term.atoms.pop().expect("a term has an atom");
        if term.coefficient != 1 || !term.atoms.is_empty() {
            return Self::Apply(
                Arithmetic::Mul,
                part(term.coefficient, term.atoms),
                part(1, vec![atom]),
            );
        }
        match &*atom {
            Atom::Variable(_) => Self::Variable,
            Atom::Apply(arithmetic, a, b) => Self::Apply(*arithmetic, a.clone(), b.clone()),
        }
    }
}

impl Arithmetic {
    /// The two sizes combined, and simplified.
    pub fn apply(self, a: &Size, b: &Size) -> Size {
        if let (Repr::Fixed(a), Repr::Fixed(b)) = (&a.0, &b.0) {
            return Size::from(self.of_numbers(*a, *b));
        }
        match self {
            Self::Add => {
                let mut sum = a.polynomial();
                sum.add(1, &b.polynomial());
                Size::new(sum)
            }
            // Multiplying out is quadratic, so a product that would be too long is not tried.
            Self::Mul if a.atoms() * b.atoms() > 4 * MOST_ATOMS => Size::too_complex(None),
            Self::Mul => Size::new(a.polynomial().times(&b.polynomial())),
            Self::ShownAs if a.fixed().is_some() || a.as_shown() == b.as_shown() => a.clone(),
            Self::ShownAs => self.unsimplified(a, b.as_shown()),
            Self::FloorDiv => floor_div(a, b),
            Self::Min | Self::Max => {
                let [if_a_is_larger, if_b_is_larger] =
                    if self == Self::Max { [a, b] } else { [b, a] };
                if (a - b).is_never_negative() {
                    if_a_is_larger.clone()
                } else if (b - a).is_never_negative() {
                    if_b_is_larger.clone()
                } else {
                    self.unsimplified(a, b)
                }
            }
        }
    }

    pub(super) fn of_numbers(self, a: i64, b: i64) -> i64 {
        match self {
            Self::Add => a.saturating_add(b),
            Self::Mul => a.saturating_mul(b),
            Self::FloorDiv if b == 0 => 0,
            Self::FloorDiv if b < 0 => a.saturating_neg().div_euclid(b.saturating_neg()),
            Self::FloorDiv => a.div_euclid(b),
            Self::Min => a.min(b),
            Self::Max => a.max(b),
            Self::ShownAs => a,
        }
    }

    fn unsimplified(self, a: &Size, b: &Size) -> Size {
        Size::new(Polynomial::of_atom(Atom::Apply(self, a.clone(), b.clone())))
    }
}

fn floor_div(a: &Size, b: &Size) -> Size {
    let dividend = a.polynomial();
    match b.fixed() {
        Some(0) => 0.into(),
        Some(divisor @ 1..) => {
            let (quotient, remainder) = dividend.split(divisor);
            Size::new(quotient) + floor_div_of_remainder(&remainder, divisor)
        }
        Some(_) => Arithmetic::FloorDiv.unsimplified(a, b),
        None => {
            // The open part of the divisor may cancel even if its constant factor does not.
            let divisor = b.polynomial();
            let factor = divisor.common_factor(divisor.constant);
            match dividend.exact_quotient(&divisor.split(factor).0) {
                Some(quotient) => Size::new(quotient) / factor,
                None => Arithmetic::FloorDiv.unsimplified(a, b),
            }
        }
    }
}

/// For a `remainder` whose constant is below `divisor`, and whose terms that does not divide.
fn floor_div_of_remainder(remainder: &Polynomial, divisor: i64) -> Size {
    if remainder.terms.is_empty() {
        return 0.into();
    }
    // As after two poolings: (x / a + c) / b is (x + a c) / (a b).
    if let Some(Atom::Apply(Arithmetic::FloorDiv, x, inner)) = remainder.only_atom()
        && let Some(both @ 1..) = inner.fixed().and_then(|inner| inner.checked_mul(divisor))
    {
        return (x + inner * remainder.constant) / both;
    }
    let common = remainder.common_factor(divisor);
    let reduced = Size::new(remainder.split(common).0);
    Arithmetic::FloorDiv.unsimplified(&reduced, &(divisor / common).into())
}

/// If `polynomial` is `rest - c * (x / k)`, a size that is at least zero only if that is:
/// `k * rest - c * x + k - 1`. So `n - n / 2` is known not to be negative.
fn without_subtracted_quotient(polynomial: &Polynomial) -> Option<Size> {
    let quotients = polynomial
        .terms
        .iter()
        .enumerate()
        .filter_map(|(index, term)| {
            let [atom] = &term.atoms[..] else { return None };
            let Atom::Apply(Arithmetic::FloorDiv, dividend, divisor) = &**atom else {
                return None;
            };
            let divisor = divisor
                .fixed()
                .filter(|&divisor| divisor > 0 && term.coefficient < 0)?;
            Some((index, dividend, divisor))
        });
    let (index, dividend, divisor) = quotients.max_by_key(|(_, dividend, _)| dividend.atoms())?;
    let mut rest = polynomial.clone();
    let coefficient = rest.terms.remove(index).coefficient;
    let bound = Size::new(rest) * divisor + dividend * coefficient + (divisor - 1);
    // Nothing is known of a size that has grown too long or overflowed.
    let is_exact = bound.as_variable() != Some(Unknown::TooComplex)
        && bound
            .polynomial()
            .all_terms()
            .iter()
            .all(|term| term.coefficient.unsigned_abs() < 1 << 40);
    is_exact.then_some(bound)
}

impl Size {
    fn new(polynomial: Polynomial) -> Self {
        if polynomial.terms.is_empty() {
            return polynomial.constant.into();
        }
        let mut atoms = 0;
        let mut is_shown_otherwise = false;
        for atom in polynomial.atoms() {
            atoms += 1;
            if let Atom::Apply(arithmetic, a, b) = atom {
                atoms += a.atoms() + b.atoms();
                is_shown_otherwise |= *arithmetic == Arithmetic::ShownAs
                    || a.is_shown_otherwise()
                    || b.is_shown_otherwise();
            }
        }
        let as_shown = is_shown_otherwise.then(|| as_shown(&polynomial));
        if atoms > MOST_ATOMS {
            return Self::too_complex(as_shown.filter(|size| size.fixed().is_some()));
        }
        Self(Repr::Open(Rc::new(Open {
            polynomial,
            atoms,
            as_shown,
        })))
    }

    /// A size that no program can evaluate. It may still be shown as a number.
    fn too_complex(as_shown: Option<Self>) -> Self {
        let polynomial = Polynomial::of_atom(Atom::Variable(Unknown::TooComplex));
        Self(Repr::Open(Rc::new(Open {
            polynomial,
            atoms: 1,
            as_shown,
        })))
    }

    /// A size that equals no other.
    pub(crate) fn variable(unknown: Unknown) -> Self {
        Self::new(Polynomial::of_atom(Atom::Variable(unknown)))
    }

    fn open(&self) -> Option<&Open> {
        match &self.0 {
            Repr::Fixed(_) => None,
            Repr::Open(open) => Some(open),
        }
    }

    fn polynomial(&self) -> Polynomial {
        match &self.0 {
            Repr::Fixed(size) => Polynomial::constant(*size),
            Repr::Open(open) => open.polynomial.clone(),
        }
    }

    pub(super) fn atoms(&self) -> usize {
        self.open().map_or(0, |open| open.atoms)
    }

    fn is_shown_otherwise(&self) -> bool {
        self.open().is_some_and(|open| open.as_shown.is_some())
    }

    fn as_shown(&self) -> &Self {
        self.open()
            .and_then(|open| open.as_shown.as_ref())
            .unwrap_or(self)
    }

    /// Its value, unless that depends on an open size.
    pub fn fixed(&self) -> Option<i64> {
        match self.0 {
            Repr::Fixed(size) => Some(size),
            Repr::Open(_) => None,
        }
    }

    /// The number that a [`Shape`](super::Shape) shows for it, if any. That is its value where
    /// every slice lies inside its axis: the first ten of an open number of steps count as ten, so
    /// a layer can be built on them. As a number in a program, it is still the true size.
    pub fn nominal(&self) -> Option<i64> {
        self.as_shown().fixed()
    }

    /// The smaller of the two. If either is open, so is the result.
    #[must_use]
    pub fn min(&self, other: impl Into<Self>) -> Self {
        Arithmetic::Min.apply(self, &other.into())
    }

    /// The larger of the two. If either is open, so is the result.
    #[must_use]
    pub fn max(&self, other: impl Into<Self>) -> Self {
        Arithmetic::Max.apply(self, &other.into())
    }

    /// What it stands for, if it is a variable on its own.
    pub(crate) fn as_variable(&self) -> Option<Unknown> {
        let polynomial = &self.open()?.polynomial;
        match polynomial.only_atom()? {
            Atom::Variable(unknown) if polynomial.constant == 0 => Some(*unknown),
            Atom::Variable(_) | Atom::Apply(..) => None,
        }
    }

    pub(crate) fn is_unnamed(&self) -> bool {
        matches!(self.as_variable(), Some(Unknown::Unnamed { .. }))
    }

    pub(crate) fn is_never_negative(&self) -> bool {
        match self
            .open()
            .and_then(|open| without_subtracted_quotient(&open.polynomial))
        {
            Some(bound) => bound.is_never_negative(),
            None => self.has_no_negative_term(),
        }
    }

    fn has_no_negative_term(&self) -> bool {
        let Some(Open { polynomial, .. }) = self.open() else {
            return self.fixed() >= Some(0);
        };
        let atom_is_never_negative = |atom: &Atom| match atom {
            Atom::Variable(_) => true,
            Atom::Apply(Arithmetic::Max, a, b) => a.is_never_negative() || b.is_never_negative(),
            Atom::Apply(Arithmetic::ShownAs, a, _) => a.is_never_negative(),
            Atom::Apply(_, a, b) => a.is_never_negative() && b.is_never_negative(),
        };
        polynomial.constant >= 0
            && polynomial.terms.iter().all(|term| term.coefficient > 0)
            && polynomial.atoms().all(atom_is_never_negative)
    }

    /// Whether it is below zero for all but the smallest open sizes, as `-n` is and `n - 1` is not.
    /// `None` for one such as `100 - n`, whose sign is anyone's guess.
    pub(crate) fn is_usually_negative(&self) -> Option<bool> {
        let Polynomial { constant, terms } = self.as_shown().polynomial();
        if terms.is_empty() {
            Some(constant < 0)
        } else if terms.iter().all(|term| term.coefficient > 0) {
            Some(false)
        } else {
            (constant <= 0 && terms.iter().all(|term| term.coefficient < 0)).then_some(true)
        }
    }

    /// Whether the two are equal, or could be for the inputs that a program will be given, as `n`
    /// and `2 * (n / 2)` could. Each run then checks the real sizes. An open size never matches a
    /// number.
    pub fn may_equal(&self, other: &Self) -> bool {
        if let (Repr::Fixed(a), Repr::Fixed(b)) = (&self.0, &other.0) {
            return a == b;
        }
        match (self.nominal(), other.nominal()) {
            (Some(a), Some(b)) => a == b,
            (None, None) => {
                let difference = self.as_shown() - other.as_shown();
                let has_one_sign =
                    difference.has_no_negative_term() || (&difference * -1).has_no_negative_term();
                difference.fixed() == Some(0) || !has_one_sign
            }
            // A slice may turn out shorter than it is shown.
            (Some(_), None) | (None, Some(_)) => {
                self.is_shown_otherwise() || other.is_shown_otherwise()
            }
        }
    }

    /// It with each part replaced for which `known` has a value. `None` if a variable is left.
    pub(crate) fn substitute(&self, known: &dyn Fn(&Self) -> Option<Self>) -> Option<Self> {
        if self.fixed().is_some() {
            return Some(self.clone());
        }
        known(self).or_else(|| match Expression::of(self) {
            Expression::Fixed(_) | Expression::Variable => None,
            Expression::Apply(arithmetic, a, b) => {
                Some(arithmetic.apply(&a.substitute(known)?, &b.substitute(known)?))
            }
        })
    }

    /// Calls `visit` with each variable that it depends on.
    pub(crate) fn for_each_variable(&self, visit: &mut dyn FnMut(&Self)) {
        match Expression::of(self) {
            Expression::Fixed(_) => {}
            Expression::Variable => visit(self),
            Expression::Apply(_, a, b) => {
                a.for_each_variable(visit);
                b.for_each_variable(visit);
            }
        }
    }

    /// Whether it depends on `variable`.
    pub(crate) fn mentions(&self, variable: &Self) -> bool {
        let mut is_found = false;
        self.for_each_variable(&mut |own| is_found |= own == variable);
        is_found
    }

    /// As a [`Shape`](super::Shape) shows it. One that is negative or overflowed is too large for
    /// any shape.
    pub(crate) fn shown(&self) -> usize {
        self.nominal().map_or(OPEN, |size| {
            usize::try_from(size).unwrap_or(OPEN).min(OPEN - 1)
        })
    }
}

/// `polynomial` with each part replaced by what it is shown as.
fn as_shown(polynomial: &Polynomial) -> Size {
    let mut sum = Size::from(polynomial.constant);
    for term in &polynomial.terms {
        let mut product = Size::from(term.coefficient);
        for atom in &term.atoms {
            product = product
                * match &**atom {
                    Atom::Variable(_) => Size::new(Polynomial::of_term(1, vec![atom.clone()])),
                    Atom::Apply(Arithmetic::ShownAs, _, shown) => shown.clone(),
                    Atom::Apply(arithmetic, a, b) => arithmetic.apply(a.as_shown(), b.as_shown()),
                };
        }
        sum = sum + product;
    }
    sum
}

impl From<i64> for Size {
    fn from(size: i64) -> Self {
        Self(Repr::Fixed(size))
    }
}

impl From<i32> for Size {
    fn from(size: i32) -> Self {
        i64::from(size).into()
    }
}

impl From<isize> for Size {
    fn from(size: isize) -> Self {
        (size as i64).into()
    }
}

/// [`OPEN`] does not say which size it stands for, so it is too large for any shape.
impl From<usize> for Size {
    fn from(size: usize) -> Self {
        i64::try_from(size)
            .ok()
            .filter(|_| size != OPEN)
            .unwrap_or(i64::MAX)
            .into()
    }
}

impl From<&Self> for Size {
    fn from(size: &Self) -> Self {
        size.clone()
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident |$a:ident, $b:ident| $result:expr;)+) => {$(
        impl<T: Into<Size>> ops::$operator<T> for &Size {
            type Output = Size;

            fn $method(self, other: T) -> Size {
                let $a = self;
                let $b = &other.into();
                $result
            }
        }

        impl<T: Into<Size>> ops::$operator<T> for Size {
            type Output = Size;

            fn $method(self, other: T) -> Size {
                (&self).$method(other)
            }
        }
    )+};
}

operators! {
    Add add |a, b| Arithmetic::Add.apply(a, b);
    Sub sub |a, b| Arithmetic::Add.apply(a, &Arithmetic::Mul.apply(b, &Size::from(-1)));
    Mul mul |a, b| Arithmetic::Mul.apply(a, b);
    Div div |a, b| Arithmetic::FloorDiv.apply(a, b);
    Rem rem |a, b| a - a / b * b;
}

/// Two sizes are equal when they are so whatever the open sizes come to.
impl PartialEq for Size {
    fn eq(&self, other: &Self) -> bool {
        match (&self.0, &other.0) {
            (Repr::Fixed(a), Repr::Fixed(b)) => a == b,
            (Repr::Open(a), Repr::Open(b)) => Rc::ptr_eq(a, b) || a.polynomial == b.polynomial,
            (Repr::Fixed(_), Repr::Open(_)) | (Repr::Open(_), Repr::Fixed(_)) => false,
        }
    }
}

/// An open size prints as `()`.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.nominal() {
            Some(size) => write!(f, "{size}"),
            None => f.write_str("()"),
        }
    }
}

impl fmt::Debug for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
