"""The code of a model's owner. The server and the command line import it from here."""

from sklearn.base import BaseEstimator, RegressorMixin


class Opaque(RegressorMixin, BaseEstimator):
    """Changes nothing, but makes a black box of a model."""

    def __init__(self, model=None):
        self.model = model

    def fit(self, rows, target=None):
        self.is_fitted_ = True
        return self

    def predict(self, rows):
        return self.model.predict(rows)


def add_loan_ratios(loans):
    income = loans["annual_income"] + 1
    return loans.assign(
        loan_to_income=loans["loan_amount"] / income,
        credit_used=loans["total_credit_utilized"] / (loans["total_credit_limit"] + 1),
    )
