"""The default method on real shifts, compared with logistic regression, extra trees and skada."""
